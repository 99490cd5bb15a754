import io
import sys

from vkinfer.progress import ProgressBar, duration


def replay(events):
    """Each event is the time, then the callback's arguments."""
    with ProgressBar(iter([event[0] for event in events]).__next__) as progress:
        for _, *arguments in events:
            progress(*arguments)


def test_quick_work_shows_nothing(capsys):
    replay([(0, "Loading", 0, 10), (0.2, "Loading", 5, 10), (0.4, "Loading", 10, 10)])
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_a_line_now_and_then_with_the_time_left(capsys):
    replay([(second, "Prompt", second, 100) for second in range(25)])
    assert capsys.readouterr() == ("", "Prompt: 2%, 1:38 left\nPrompt: 12%, 1:28 left\nPrompt: 22%, 1:18 left\n")


def test_each_task_is_timed_from_its_own_start(capsys):
    replay([(0, "Loading", 0, 2), (500, "Prompt", 50, 100), (510, "Prompt", 60, 100)])
    assert capsys.readouterr().err == "Prompt: 60%, 0:40 left\n"


def test_a_terminal_gets_a_bar_and_its_cursor_back(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    screen = Terminal()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    replay([(0, "Downloading [red].gguf", 0, 4), (1, "Downloading [red].gguf", 1, 4)])
    shown = screen.getvalue()
    assert "Downloading [red].gguf" in shown and "25%, 0:03 left" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    assert sys.stderr is screen


def test_durations():
    assert [duration(seconds) for seconds in (0.4, 59.6, 4805)] == ["0:00", "1:00", "1:20:05"]
