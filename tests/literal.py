"""Texts that look like Markdown but are not. Every character of them must be shown."""

LITERAL = [
    "2*3*4 = 24",
    "2**3**4 and 2 *3 + 4* 5",
    "(a+b)*(c+d)*(e+f) and (*p)*(*q)",
    "f(*args, **kwargs) and x*y*z",
    "__init__.py, __name__ and _private_",
    "src/**/*.py, **/tests/** and *.*",
    "/*note*/ and *_test*.py",
    r"C:\src\_old\.git\*.txt",
    r"\\server\share\$Recycle.Bin",
    "C:\\dir\\\nnext",
    r"\d+\.\d+ and a\[0\]",
    "$5 or $6, $5-$6, and 5$ or 6$",
    "$HOME/$USER:$PATH",
    "$(pwd)/$(date) ${a}${b}",
    "f[0](x) and a &lt; b",
    "12\n+ 30",
    "12\n- 30",
    "24.",
    "x\n=\n5",
    ">= 5\n>>> 2",
]
