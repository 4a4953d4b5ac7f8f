"""How often trained heads' first guess is right, at every place of the target's answers."""

from benchmarks.setting import parser
from benchmarks.simulator.record import listen

if __name__ == "__main__":
    flags = parser(__doc__, prompts=True)
    flags.add_argument("heads", nargs="+", help="such as eagle:PATH")
    args = flags.parse_args()
    heard = listen(args, {form: form for form in args.heads})
    for form in args.heads:
        firsts = [right == 0 for _, right in heard.outcomes(form)]
        print(f"{form}: {sum(firsts) / len(firsts):.1%} of {len(firsts):,} first guesses")
