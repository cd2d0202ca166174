"""The benchmark: codehamr beside pi and Codex on a scripted loopback server. Linux only. Run `python bench -h`.

cli          options
compare      the rows that are measured beside the peers, and their targets
wide         the tables for codehamr alone
scale        large repositories, files and sessions
interactive  latency and CPU in a terminal
undo         what undo adds to a turn
launcher     starts the module with its undo on or off
shell        a loop through the shell tool against plain bash
prefill      what a conversation costs a server with one cache slot
followup     what a second prompt costs it
script       what the scripted model thinks and does in a long turn
live         prefill, the warm-up and a note, on a real llama-server
alternation  a turn cut short, on a real llama-server with a strict template
relay        stands between the program and that server
templates/   the chat templates for those rows
install      the peers and codehamr's forms
programs     how each is configured and started
workspace    a scratch home, project and server for one program
model        the scripted server, with a clock and a token count
chunked      its HTTP framing
processes    isolation, and memory and CPU over a process tree
terminal     a pseudo-terminal
report       Markdown
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Failure(Exception):
    """A measurement could not be taken. It is reported in place of a figure."""
