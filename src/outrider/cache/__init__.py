"""What models have computed for a text, kept within one memory budget.

`kinds.py` says what each kind of layer keeps, and `page_table.py` holds that for one sequence.
`prefix_tree.py` lets later sequences reuse it. Each model has one tree, with a root for each salt.
"""
