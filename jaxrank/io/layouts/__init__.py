"""From a table of text to judgements.

`matching` selects an entry of `registry` and gives each column a role. `parsing` converts the
result, once `accounting` has shown that no other column could change it.
"""
