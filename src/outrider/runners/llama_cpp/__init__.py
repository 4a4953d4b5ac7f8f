"""GGUF files on llama.cpp's kernels, on a GPU or the CPU.

llama.cpp keeps keys and values in cells, one for each token. A cell carries sequence ids, and a row
attends to the cells that carry its own. Trees, batches and the prefix cache are all made of that.

    backend.py     which models run here, asked or unasked
    loading.py     loading one, and its MTP layer
    converted.py   the GGUF file that is made once from any other checkpoint
    trial.py       opening a file in another process first, as llama.cpp may abort on it
    placement.py   how many layers fit on the GPU
    context.py     the calls into llama.cpp
    positions.py   where a cell stands, which an image can shift
    memory.py      what the files below need of those calls; they never import llama.cpp
    probe.py       finding out what kind of cache a model has
    allocation.py  the number of cells and ids, which grows within the budget
    slot.py        one text in the cache, and going back in it
    slots.py       which text each id holds: the prefix cache
    state.py       one sequence, with an id for each branch of its tree
    runner.py      the passes
    mtp.py         a model's own MTP layer
"""
