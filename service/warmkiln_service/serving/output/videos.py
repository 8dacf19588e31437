"""Clips as files. Frames are encoded as they come, so that no video is whole as pixels."""

import itertools
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from warmkiln_service.pipeline.videos.clips import Clip, Sound

VideoFormat = Literal["mp4", "lossless"]
_BT709, _SRGB_CURVE, _LIMITED_RANGE = 1, 13, 1  # FFmpeg's numbers for them
_RATE_DENOMINATOR = 1001  # as in 29.97
_AAC_RATES = 8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000
_AAC_BITS_A_CHANNEL = 96_000
# Without it, x264 on AVX-512 makes other bytes of the same frames each time, at some widths.
_REPEATABLE = {"x264-params": "cpu-independent=1"}
_THREADS = 4  # each holds frames, and the VAE is slower than a few


@dataclass(frozen=True)
class EncodedVideo:
    data: bytes
    mime_type: str
    width: int
    height: int
    frames: int
    fps: float
    seed: int
    has_sound: bool
    blocked: bool | None = None  # by the safety checker, if one ran


@dataclass(frozen=True)
class _Container:
    name: str
    mime_type: str
    options: Mapping[str, str]
    codec: str
    codec_options: Mapping[str, str]
    pixel_format: str
    sound_codec: str


_CONTAINERS: Mapping[VideoFormat, _Container] = {
    # With its index at the start, a browser plays it before it has all of it.
    "mp4": _Container(
        name="mp4",
        mime_type="video/mp4",
        options={"movflags": "+faststart"},
        codec="libx264",
        codec_options={"crf": "18", "preset": "fast", "rc-lookahead": "10", **_REPEATABLE},
        pixel_format="yuv420p",
        sound_codec="aac",
    ),
    "lossless": _Container(
        "matroska", "video/x-matroska", {}, "ffv1", {"level": "3"}, "bgr0", "pcm_f32le"
    ),
}
# The same frames give the same bytes, and the sound waits for the frames that it goes between.
_MUXING = {"fflags": "+bitexact", "max_interleave_delta": "0"}


def encode_video(clip: Clip, video_format: VideoFormat) -> EncodedVideo:
    import av  # it is an extra, without which no video model loads

    kind = _CONTAINERS[video_format]
    frames = itertools.chain.from_iterable(clip.chunks)
    first = next(frames)
    height, width, _ = first.shape
    rate = Fraction(clip.fps).limit_denominator(_RATE_DENOMINATOR)
    count = 0
    # FFmpeg opens an MP4 again by its name, to move its index.
    with tempfile.TemporaryDirectory(prefix="warmkiln-") as scratch:
        path = Path(scratch, "video")
        with av.open(
            str(path), "w", kind.name, container_options={**_MUXING, **kind.options}
        ) as file:
            stream = _add_frames_stream(file, kind, rate, width, height)
            if clip.sound:
                _add_sound(file, kind, clip.sound)
            for count, pixels in enumerate(itertools.chain([first], frames), 1):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                    format=kind.pixel_format, **_conversion_to(kind.pixel_format)
                )
                frame.pts = count - 1
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        data = path.read_bytes()
    return EncodedVideo(
        data=data,
        mime_type=kind.mime_type,
        width=width,
        height=height,
        frames=count,
        fps=float(rate),
        seed=clip.seed,
        has_sound=bool(clip.sound),
        blocked=clip.caught,
    )


def _conversion_to(pixel_format: str) -> dict[str, Any]:
    is_yuv = pixel_format.startswith("yuv")
    return {"dst_colorspace": "ITU709", "dst_color_range": "MPEG"} if is_yuv else {}


def _add_frames_stream(file: Any, kind: _Container, rate: Fraction, width: int, height: int) -> Any:
    stream = file.add_stream(kind.codec, rate, dict(kind.codec_options))
    codec = stream.codec_context
    codec.width, codec.height, codec.pix_fmt = width, height, kind.pixel_format
    codec.thread_count = _THREADS
    if _conversion_to(kind.pixel_format):  # or else each player guesses the colours from the size
        codec.colorspace = codec.color_primaries = _BT709
        codec.color_trc = _SRGB_CURVE
        codec.color_range = _LIMITED_RANGE
    return stream


def _add_sound(file: Any, kind: _Container, sound: Sound) -> None:
    import av

    channels = len(sound.samples)
    layout = "mono" if channels == 1 else "stereo"
    is_aac = kind.sound_codec == "aac"
    rate = sound.rate if sound.rate in _AAC_RATES or not is_aac else _AAC_RATES[-1]
    stream = file.add_stream(kind.sound_codec, rate, layout=layout)
    if is_aac:
        stream.bit_rate = channels * _AAC_BITS_A_CHANNEL
    for start in range(0, sound.samples.shape[1], sound.rate):  # so that a player can seek
        second = sound.samples[:, start : start + sound.rate].copy()
        frame = av.AudioFrame.from_ndarray(second, "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = sound.rate, start, Fraction(1, sound.rate)
        file.mux(stream.encode(frame))
    file.mux(stream.encode())
