"""A benchmark's results as a table and as a chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warmkiln.cli import output

Results = Mapping[str, Any]
_PEER, _EXACT, _LOSSY = "#8b95a1", "#d9480f", "#f4b183"


def _is_ours(row: Results) -> bool:
    return bool(row["name"].startswith("warmkiln"))


def speed(results: Results, row: Results) -> float:
    """Against the fastest peer of the same precision, or of any if none has it."""
    peers = [each for each in results["rows"] if not _is_ours(each)]
    alike = [each for each in peers if each["precision"] == row["precision"]] or peers
    return float(min(each["seconds_per_image"] for each in alike) / row["seconds_per_image"])


def _heading(results: Results) -> str:
    machine = results["hardware"]
    return (
        f"{results['model']}, {results['width']}x{results['height']}, {results['steps']} steps\n"
        f"{machine['name']}, {machine['instruction_set']}, {machine['threads']} threads, "
        f"matrix multiply at {machine['matmul_gflops']:.0f} GFLOP/s"
    )


def print_results(results: Results) -> None:
    print(_heading(results) + "\n")
    output.print_table(
        ("", "precision", "s/image", "speed", "cold ready", "warm ready", "peak memory", "PSNR"),
        (
            (
                row["name"],
                row["precision"],
                f"{row['seconds_per_image']:.2f}",
                f"{speed(results, row):.2f}x",
                f"{row['cold_ready_seconds']:.0f} s" if "cold_ready_seconds" in row else "-",
                f"{row['ready_seconds']:.0f} s",
                f"{row['peak_rss_bytes'] / 1e9:.1f} GB",
                "reference" if row is results["rows"][0] else f"{row['psnr']:.0f} dB",
            )
            for row in results["rows"]
        ),
    )
    for row in results["absent"]:
        print(f"{row['name']} at {row['precision']}: {row['reason']}")
    print("\nspeed is against the fastest peer; ready is from process start to a one-step image")
    ours = next(filter(_is_ours, results["rows"]))
    print(f"engines ready from a warm cache: {ours['cached_engine_ready_seconds']:.1f} s")
    if "cold_engine_ready_seconds" in ours:
        print(f"engines ready from an empty cache: {ours['cold_engine_ready_seconds']:.0f} s")
        print(f"a build's peak memory: {ours['build_peak_rss_bytes'] / 1e9:.2f} GB")
    plans = (f"{name} {output.megabytes(size)}" for name, size in ours["plan_bytes"].items())
    print(f"plans: {', '.join(plans)}")
    for row in results["rows"]:
        if "int8" in row["name"]:
            layers = row["rewrites"]["denoiser"].get("int8", 0)
            print(f"layers of the denoiser that were faster in int8: {layers}")


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = sorted(results["rows"], key=lambda row: row["seconds_per_image"])
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row['name']}, {row['precision']}" + ", lossy" * row["lossy"] for row in rows],
        [row["seconds_per_image"] for row in rows],
        color=[_LOSSY if row["lossy"] else _EXACT if _is_ours(row) else _PEER for row in rows],
    )
    labels = [f"{row['seconds_per_image']:.3g} s, {speed(results, row):.2f}×" for row in rows]
    axes.bar_label(bars, labels, padding=4)
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Seconds an image, and speed against the fastest peer")
    figure.suptitle(_heading(results), fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)
