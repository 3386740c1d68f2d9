from benchmarks import papers
from benchmarks.console import create_parser

papers.main(**vars(create_parser(papers.__doc__, papers.SECTIONS).parse_args()))
