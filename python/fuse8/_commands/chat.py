"""fuse8 chat: a conversation in the terminal, or with the lines of a pipe."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Generator, Iterator

from .._abi import Finish
from .._sampling import Sampling
from .._text import open_text
from ..errors import DataError
from ..generation import LanguageModel
from .arguments import Once, add_model_arguments, add_sampling_arguments, sampling_of
from .model import open_model_to_fit, say, warn_of_unused, warn_of_unused_draws

HELP = "Ctrl-C stops a reply, Ctrl-D or /exit ends, /clear starts anew, and a \\ at its end continues a line"

# A terminal would obey these, so a reply could clear it, retitle it or write to the clipboard.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
_CONTROLS[ord("\r")] = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"In a terminal, {HELP}. From a pipe, each line is a message."
    parser.add_argument("--system", action=Once, metavar="TEXT", help="the system message (default: the template's)")
    add_sampling_arguments(parser)
    add_model_arguments(parser)


class Conversation:
    def __init__(self, model: LanguageModel, system: str | None, sampling: Sampling) -> None:
        self._model, self._sampling = model, sampling
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.exchanges: list[tuple[str, str]] = []
        self.finish = Finish.NONE  # of the last reply
        # What the template or the engine refuses is better said before anything is typed.
        model.engine.cancel(model.submit(self._encode([], "Hi"), **sampling))
        if system:
            greeting, render = {"role": "user", "content": "Hi"}, model.tokenizer.render_chat
            is_dropped = render([*self._opening, greeting]) == render(
                [{"role": "system", "content": f"{system}."}, greeting]
            )
            warn_of_unused(is_dropped, "--system", "the chat template leaves it out")

    def _encode(self, exchanges: list[tuple[str, str]], message: str) -> list[int]:
        texts = [*(text for exchange in exchanges for text in exchange), message]
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return self._model.tokenizer.encode_chat([*self._opening, *turns])

    def _prompt(self, message: str) -> list[int]:
        """Makes room for the reply. It forgets down to half the context at once, since the rest is then read again."""
        context, ids = self._model.max_length, self._encode(self.exchanges, message)
        if len(ids) + min(self._sampling.get("max_new_tokens") or context, context // 4) <= context:
            return ids
        dropped = 0
        while len(ids) > context // 2 and dropped < len(self.exchanges):
            dropped += 1
            ids = self._encode(self.exchanges[dropped:], message)
        if len(ids) > context:
            raise DataError(f"the message is too long: it makes {len(ids):,} tokens, and the context holds {context:,}")
        if dropped:
            say(f"the context is full, so the model forgets the oldest {dropped} of {len(self.exchanges)} exchanges")
            del self.exchanges[:dropped]
        return ids

    def reply(self, message: str) -> Generator[str, None, None]:
        """Yields it in pieces. A reply that is closed early is remembered as far as it came."""
        engine, decoder = self._model.engine, self._model.tokenizer.decoder()
        request = self._model.submit(self._prompt(message), **self._sampling)
        text, self.finish = "", Finish.NONE
        try:
            while not self.finish:
                for output in engine.step():
                    if output.error and output.finish == Finish.ERROR:
                        raise output.error
                    self.finish = output.finish
                    piece = "" if self.finish == Finish.END_TOKEN else decoder.push(output.token)
                    piece += decoder.flush() if self.finish else ""
                    text += piece
                    yield piece
        finally:
            engine.cancel(request)
            if text or self.finish:
                self.exchanges.append((message, text))


def _answer(conversation: Conversation, message: str) -> None:
    escapes, last = _CONTROLS if sys.stdout.isatty() else {}, None
    with contextlib.closing(conversation.reply(message)) as pieces:
        try:
            for last in pieces:
                print(last.translate(escapes), end="", flush=True)
        finally:
            if last is not None:
                print(flush=True)
    if conversation.finish == Finish.CONTEXT:
        say("the reply was cut off, since the context is full")
    elif conversation.finish == Finish.LENGTH:
        say("the reply was cut off at its limit, which --generate sets")


def _typed_messages() -> Iterator[str]:
    importlib.import_module("readline")  # which gives `input` editing and history
    is_shown = sys.stdout.isatty()

    def ask(prompt: str) -> str:
        """The prompts stay out of replies that go to a file."""
        print("" if is_shown else prompt, end="", file=sys.stderr, flush=True)
        return input(prompt if is_shown else "")

    while True:
        try:
            print(file=sys.stderr)
            message = ask("> ")
            while message.endswith("\\"):
                message = f"{message[:-1]}\n{ask('. ')}"
        except KeyboardInterrupt:  # drops what was typed
            continue
        except EOFError:
            print(file=sys.stderr)
            return
        yield message


def _piped_messages() -> Iterator[str]:
    with open_text(None) as lines:
        yield from (line.removesuffix("\n") for line in lines)


def run(arguments: argparse.Namespace) -> None:
    model = open_model_to_fit(arguments)
    warn_of_unused_draws(model, arguments)
    conversation = Conversation(model, arguments.system, sampling_of(arguments))
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    if is_typed:
        say(HELP)
    for message in _typed_messages() if is_typed else _piped_messages():
        match message.strip():
            case "":
                pass
            case "/exit":
                return
            case "/clear":
                conversation.exchanges.clear()
            case _:
                try:
                    _answer(conversation, message)
                except (KeyboardInterrupt, DataError) as problem:
                    if not is_typed:  # its later lines may count on this one
                        raise
                    if isinstance(problem, DataError):
                        say(f"error: {problem}")
