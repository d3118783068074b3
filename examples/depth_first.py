"""Search a program that has no undo, with a checkpoint at each step and a rollback at each dead end.

The program keeps a number in its memory, and logs each move to its disk. The goal is to get from 1 to 8.
"""

from e2b import Sandbox

from aenvd.client import Branches

GAME = """
number=1
while read -r move < moves; do
    number=$((number $move))
    echo "$move" >> played
    echo $number > answers
done
"""
MOVES, GOAL = ("* 4", "+ 3", "* 2"), 8


def play(box: Sandbox, move: str) -> int:
    return int(box.commands.run('echo "$MOVE" > moves; cat answers', envs={"MOVE": move}).stdout)


def search(box: Sandbox, branches: Branches, depth: int = 0) -> bool:
    """If it succeeds, the sandbox is left at the goal."""
    here = branches.checkpoint(f"depth {depth}")
    for move in MOVES:
        number = play(box, move)
        print(f"{'  ' * depth}{move} gives {number}")
        if number == GOAL or (number < GOAL and search(box, branches, depth + 1)):
            return True
        branches.rollback(here)
    branches.delete(here)
    return False


def main() -> None:
    with Sandbox.create(timeout=900) as box, Branches(box) as branches:
        box.commands.run("mkfifo moves answers")
        box.commands.run(GAME, background=True, timeout=0)
        if search(box, branches):
            print("The disk remembers only:", ", ".join(box.files.read("played").splitlines()))


if __name__ == "__main__":
    main()
