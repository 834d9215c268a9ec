"""TensorBoard's event files.

Written directly, where SummaryWriter has a thread: an event is on disk before the checkpoint that follows it, and a
full disk raises where it can be explained.
"""

import io
import socket
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from PIL.Image import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer.report.audio import Audio
from trainer.report.histograms import Histogram

# A run on an object store sends its open file again with each checkpoint.
_LARGEST_FILE = 16 << 20


class TensorBoard:
    def __init__(self, folder: Path, purge_from: int) -> None:
        self._folder = folder
        self._logged_again: dict[int, list[Any]] = {}
        self._begin_a_file()
        self._write(step=purge_from, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def _begin_a_file(self) -> None:
        self._folder.mkdir(exist_ok=True)
        # Readers take the files in the order of their names, also when two starts fall in one second.
        stamps = [path.name.split(".")[3] for path in self._folder.glob("events.out.tfevents.*")]
        stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdigit())])
        self._bytes = (self._folder / f"events.out.tfevents.{stamp}.{socket.gethostname()}").open("wb")
        self._file = RecordWriter(self._bytes)
        self._write(file_version="brain.Event:2")

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self._log(step, [_value(tag, value) for tag, value in values.items()])

    def _log(self, step: int, encoded: list[Any]) -> None:
        if self._bytes.tell() > _LARGEST_FILE:
            self.close()
            self._begin_a_file()
        new = [value for value in encoded if value not in self._logged_again.get(step, ())]
        self._write(step=step, summary=summary_pb2.Summary(value=new))

    def log_settings(self, step: int, settings: Mapping[str, Any]) -> None:
        """For the HParams table, which takes its figures from the scalars."""
        session = plugin_data_pb2.SessionStartInfo(group_name=str(settings["out"]))
        for name, value in settings.items():
            if isinstance(value, bool):
                session.hparams[name].bool_value = value
            elif isinstance(value, int | float):
                session.hparams[name].number_value = value
            elif value not in (None, []):
                session.hparams[name].string_value = str(value).encode(errors="replace").decode()
        described = hparams.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_start_info=session))
        self._log(
            step,
            [
                summary_pb2.Summary.Value(
                    tag=hparams.SESSION_START_INFO_TAG, metadata=described, tensor=hparams.NULL_TENSOR
                )
            ],
        )

    def log_again(self, step: int, media: list[Any]) -> None:
        """What `read_back` gave for a step that was purged. What the resumed run repeats of it is left out."""
        self._logged_again[step] = media
        self._write(step=step, summary=summary_pb2.Summary(value=media))

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        self._file.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()


def read_back(folder: Path, step: int) -> tuple[set[int], list[Any]]:
    """The steps that have numbers, and the texts, images and histograms of this one."""
    drawn, media = set[int](), dict[str, Any]()
    for event in (event for path in sorted(folder.glob("events.out.tfevents.*")) for event in _events_in(path)):
        if event.HasField("session_log") and event.step <= step:
            media.clear()
        for value in event.summary.value:
            if value.HasField("simple_value"):
                drawn.add(event.step)
            elif event.step == step:
                media[value.tag] = value
    return drawn, list(media.values())


def _events_in(path: Path) -> Iterator[Any]:
    """Up to the first damage. TensorBoard's own reader checks every byte in Python, which would slow each start."""
    size = path.stat().st_size
    with path.open("rb") as file, suppress(DecodeError):
        # An event has its length and a checksum before it, and a checksum after it.
        while 0 < (length := int.from_bytes(file.read(12)[:8], "little")) <= size - file.tell() - 4:
            yield event_pb2.Event.FromString(file.read(length + 4)[:-4])


def _value(tag: str, value: Any) -> Any:
    summary = summary_pb2.Summary
    if isinstance(value, Image):
        value.convert("RGB").save(png := io.BytesIO(), "PNG")
        image = summary.Image(height=value.height, width=value.width, colorspace=3, encoded_image_string=png.getvalue())
        return summary.Value(tag=tag, image=image)
    if isinstance(value, Audio):
        sizes = {"sample_rate": value.rate, "num_channels": value.channels, "length_frames": value.frames}
        audio = summary.Audio(encoded_audio_string=value.wav, content_type="audio/wav", **sizes)
        return summary.Value(tag=tag, audio=audio)
    if isinstance(value, Histogram):
        edges = np.linspace(value.low, value.high, len(value.counts) + 1).tolist()
        # TensorBoard takes a bin's left edge from the bin before, so an empty one goes first.
        bins = {"bucket_limit": edges, "bucket": [0, *value.counts], "num": sum(value.counts)}
        moments = {"min": value.low, "max": value.high, "sum": value.total, "sum_squares": value.squares}
        return summary.Value(tag=tag, histo=summary_pb2.HistogramProto(**bins, **moments))
    if isinstance(value, str):
        # TensorBoard renders Markdown. Indented, every line is shown as the text it is.
        literal = textwrap.indent("\n".join(value.splitlines()), "    ", lambda _: True)
        text = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[literal.encode(errors="replace")])
        return summary.Value(tag=tag, tensor=text, metadata={"plugin_data": {"plugin_name": "text"}})
    return summary.Value(tag=tag, simple_value=value)
