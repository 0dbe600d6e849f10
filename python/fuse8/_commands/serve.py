"""fuse8 serve"""

import argparse
import logging
import os
import signal
import sys

from ..errors import OptionError
from ..server import Server, Settings, listen
from .arguments import add_model_arguments, add_sampling_arguments, sampling_of
from .model import open_model_to_fit, say

SCORED_TOKENS = 128  # of prompts, in one step

NOTES = """\
A request that gives no length runs to the end of the context, or as a completion for 16 tokens. One that cannot fit
is refused. The default is greedy unless the folder has do_sample, which implies a top_k of 50. A request that then
gives top_p, top_k, min_p or several choices, but no temperature, draws at 1. Choice i draws with seed + i.

Up to 32 stop strings of 256 characters are taken, and a stream holds back text that may yet become one. Tokens within
1/60 s share a chunk, and a failure after the first chunk ends the stream with an error event. Log-probabilities list
the end token too, and name part of a character as in bytes:\\xe2\\x80. text_offset counts characters, and
usage.prompt_tokens_details.cached_tokens the tokens that came from the prefix cache. /v1/models gives the context as
max_model_len.

A response_format is json_object or json_schema, and its reply is on one line. A schema is refused for a keyword that
llguidance lacks, such as uniqueItems, or for an exact number whose digits reach 2^53 or that has over 22 decimal
places; such a bound is moved slightly inwards. If llguidance finds no value, as it may for multipleOf with close
bounds, list the values in an enum.

A request counts in the queue as its prompts times n. The statuses are 401 without the header "Authorization: Bearer
KEY", 403 for a Host that is not loopback, 404 for another model, 413 for too large a body, 415 for one that is not
JSON, 429 for a full queue, 500 for an overflow, and 503 after the drain or a second Ctrl-C. Clients wait while the
model loads. One that hangs up frees its pages at the next step, and in a shutdown one that does not read its reply is
dropped two seconds after the drain.

A plan keeps the sizes of its cache, and so does a spec without the consts max_length and cache_tokens.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = NOTES, argparse.RawDescriptionHelpFormatter
    group = parser.add_argument_group("to serve")
    group.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    group.add_argument("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: %(default)s)")
    keys = group.add_mutually_exclusive_group()
    keys.add_argument("--api-key", metavar="KEY", help="default: FUSE8_API_KEY, which other users cannot see")
    keys.add_argument("--no-api-key", action="store_true", help="let in anyone who can reach the address")
    group.add_argument("--served-model-name", metavar="NAME", help="default: MODEL, as given")
    group.add_argument("--no-prefix-reuse", action="store_true", help="so no client can tell what others have sent")
    for flag, kind, default, meaning in (
        ("--max-batch", int, 32, "the most sequences in a step"),
        ("--max-queue", int, Settings.max_queue, "the most sequences that run or wait"),
        ("--max-body-bytes", int, Settings.max_body_bytes, "the largest request"),
        ("--drain-seconds", float, Settings.drain_seconds, "how long requests may go on after SIGTERM"),
    ):
        group.add_argument(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def _settings(arguments: argparse.Namespace) -> Settings:
    key = os.environ.get("FUSE8_API_KEY") if arguments.api_key is None else arguments.api_key
    return Settings(
        name=arguments.served_model_name or arguments.model,
        api_key=None if arguments.no_api_key else key,
        is_open=arguments.no_api_key,
        sampling=sampling_of(arguments),
        max_body_bytes=arguments.max_body_bytes,
        max_queue=arguments.max_queue,
        drain_seconds=arguments.drain_seconds,
    )


def run(arguments: argparse.Namespace) -> None:
    logging.basicConfig(format="fuse8: %(message)s")
    settings, batch = _settings(arguments), arguments.max_batch
    if batch < 1:
        raise OptionError(f"max_batch must be at least 1, but it is {batch}")
    with listen(arguments.host, arguments.port, settings) as listener:
        bounds = {"seqs": batch, "wanted": max(batch, SCORED_TOKENS)}
        model = open_model_to_fit(
            arguments, sequences=batch, defines=bounds, reuse_prefixes=not arguments.no_prefix_reuse
        )
        server = Server(model, settings)
        host, port = listener.getsockname()[:2]
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again, when it has drained
        say(f"serving {settings.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])
