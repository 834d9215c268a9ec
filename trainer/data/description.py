"""What a run says about its data at the start."""

from trainer.config import Config
from trainer.data.indexed import Rows
from trainer.data.lane_order import lane_count
from trainer.data.mixture import Mixture
from trainer.data.opening import Data, Single, singles
from trainer.data.stream import Stream
from trainer.messages import say, tallies, warn


def size_in_words(data: Data, most: int | None) -> str:
    if isinstance(data, Mixture):
        return "a mixture of " + ", ".join(f"{name} {share:.1%}" for name, share in data.shares.items())
    if isinstance(data, Rows):
        return f"{min(len(data), most or len(data)):,} examples"
    return "held out of the stream" if data.holdout == "only" else "streamed"


def describe_training(train: Data, val: dict[str, Single], config: Config, processes: int) -> None:
    for name, data in singles(train).items():
        prefix = f"{name}: " if name else ""
        if isinstance(data, Stream) and data.order_in_words:
            say(data.order_in_words)
        elif isinstance(data, Stream):
            for line in (_lanes(data, config, processes), *data.shards.remarks):
                say(prefix + line)
        elif name:
            say(prefix + size_in_words(data, None))
        if isinstance(data, Rows) and data.counts:
            say(f"{prefix}while preparing the data: {tallies(data.counts)}")
    streams = [data for data in (*singles(train).values(), *val.values()) if isinstance(data, Stream)]
    for warning in dict.fromkeys(warning for stream in streams for warning in stream.shards.warnings):
        warn(warning)


def _lanes(stream: Stream, config: Config, processes: int) -> str:
    lanes, shards = lane_count(stream, config), len(stream.shards.units)
    if stream.shards.one_lane_since:
        return f"the stream is read in one lane, since {stream.shards.one_lane_since}"
    line = f"the stream's {shards:,} shards are read in {'one lane' if lanes == 1 else f'{lanes} lanes'}"
    if lanes >= processes:
        return line
    remedy = f"a new run with --lanes {processes}" if shards >= processes else "more shards"
    return f"{line}, so some of the {processes} processes read the same rows. To share all the reading, give {remedy}"
