"""/diff and /undo as the user meets them."""

import re
from pathlib import Path

from project import ANSWER, FIX, GIVE_UP
from screen import Screen, prompts
from server import bash, write

MESS = FIX, write("new.py", "fresh = 1\n"), bash("rm test_shop.py; head -c 9 /dev/zero > blob.bin")


def test_diff_shows_the_last_turn_that_changed_files_whole_and_in_colour(project, server):
    long = write("long.py", "".join(f"row_{number} = 0\n" for number in range(60)))
    steps = write("earlier.py", "x\n"), GIVE_UP, *MESS, long, GIVE_UP, ANSWER
    with Screen(project, *steps, flags="--yolo") as screen:
        assert [screen.turn(prompt) for prompt in "abc"] == ["UNVERIFIED", "UNVERIFIED", "unchanged"]
        requests = len(server.requests)
        screen.enter("/diff")
        screen.see("test_shop.py (removed)")
        shown = screen.quit().partition("> /diff")[2]
        assert (screen.style("price + count").fg, screen.style("price * count").fg) == ("red", "green")
    headings = ["blob.bin (created, binary", "new.py (created)", "shop.py (changed)"]
    wanted = [*headings, "fresh = 1", "row_59 = 0", "price * count", "def test_total"]
    assert [text for text in wanted if text not in shown] == []
    assert "earlier.py" not in shown and len(server.requests) == requests


def test_undo_names_what_it_restored_and_kept_and_tells_the_model(project, server):
    with Screen(project, *MESS, GIVE_UP, ANSWER, flags="--yolo", columns=300) as screen:
        screen.turn("go")
        screen.enter("/undo")
        undone = screen.see_row(r"^Undone: (.*)\.\n")[1]
        kept = Path(screen.see_row(r"is kept .* in (/.*)\n")[1])
        assert screen.turn("next") == "unchanged"
    assert sorted(undone.split(", ")) == ["blob.bin", "new.py", "shop.py", "test_shop.py"]
    assert project.sh("git status --porcelain") == ""
    assert "price * count" in (kept / "shop.py").read_text()
    assert re.search(r"undid.*shop\.py", prompts(server.requests[-1])[-1])


def test_undo_again_goes_a_turn_further_back_also_after_a_resume(project):
    project.run(FIX, GIVE_UP)
    project.run(write("new.py", "x\n"), GIVE_UP, flags="--yolo --resume -p")
    with Screen(project, flags="--resume") as screen:
        screen.enter("/undo")
        screen.see("Undone: new.py.")
        assert project.sh("git status --porcelain") == " M shop.py\n"
        screen.enter("/undo")
        screen.see("Undone: shop.py.")
    assert project.sh("git status --porcelain") == ""


def test_undo_names_and_leaves_alone_what_has_changed_since(project):
    with Screen(project, FIX, write("new.py", "x\n"), GIVE_UP, flags="--yolo") as screen:
        screen.turn("go")
        project.put("shop.py", "mine\n")
        screen.enter("/undo")
        screen.see("Undone: new.py.", "Left alone", "shop.py (changed since)")
    assert project.get("shop.py") == b"mine\n"


def test_with_no_changing_turn_both_say_so(project):
    result = project.run(ANSWER, flags="", typed="/diff\n/undo\n")
    assert result.code == 0 and result.out.count("! No change") == 2


def test_undo_is_not_run_on_a_guess(project):
    result = project.run(FIX, GIVE_UP, flags="--yolo", typed="/un\n/undo is broken\n")
    assert result.out.count("no command /un") == 2
    assert b"price * count" in project.get("shop.py")
