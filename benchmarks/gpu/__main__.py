import sys
import time

from benchmarks import gpu
from benchmarks.console import create_parser, print_environment
from benchmarks.gpu import agreement, determinism, speed
from benchmarks.gpu.workers import DEVICE_ENVIRONMENT, create_pool, describe_device, wait_for_result

SECTIONS = "speed", "determinism", "agreement"
CASE_NAMES = dict.fromkeys([*speed.WORKLOADS, *determinism.CASES, *agreement.CHECKS])

parser = create_parser(gpu.__doc__, SECTIONS)
parser.epilog = f"Cases: {', '.join(CASE_NAMES)}."
parser.add_argument(
    "--sizes", nargs="+", type=int, metavar="STUDENTS", help="for speed; by default 1M and 10M"
)
parser.add_argument("--cases", nargs="+", choices=CASE_NAMES, metavar="CASE", help="only these")
parser.add_argument(
    "--timeout-seconds", type=float, default=290, help="for the whole run; by default 290"
)
arguments = parser.parse_args()
start = time.monotonic()
deadline = start + arguments.timeout_seconds
sections, selected = arguments.sections or SECTIONS, arguments.cases or CASE_NAMES

print_environment()
with create_pool(DEVICE_ENVIRONMENT, 1) as pool:
    platform, device_kind = wait_for_result(pool.apply_async(describe_device), deadline)
is_cpu = platform == "cpu"
if is_cpu and not arguments.quick:
    sys.exit("JAX found no GPU, so nothing was measured. --quick runs a smoke test on the CPU.")
print("SMOKE TEST on a CPU: these are not GPU results.\n" if is_cpu else f"On {device_kind}.\n")

sizes = arguments.sizes or ([10_000] if arguments.quick else [1_000_000, 10_000_000])
student_count = 300 if arguments.quick else 2000
failures = []
for section in sections:
    print(f"### {section} (at {time.monotonic() - start:.0f} s)\n", flush=True)
    if section == "speed":
        failures += speed.run_section(selected, sizes, deadline)
    elif section == "determinism":
        failures += determinism.run_section(selected, student_count, deadline, is_cpu)
    else:
        failures += agreement.run_section(selected, student_count, deadline)
print(f"Finished in {time.monotonic() - start:.0f} s.")
if failures:
    sys.exit("\n".join(["Failures:", *failures]))
