"""A benchmark's results as a table and as a chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warmkiln.cli import output

Results = Mapping[str, Any]
_PEER, _EXACT, _LOSSY = "#8b95a1", "#d9480f", "#f4b183"


def _is_ours(row: Results) -> bool:
    return bool(row["name"].startswith("warmkiln"))


def speed(results: Results, row: Results, figure: str = "seconds_per_image") -> float:
    return float(_rival(results, row, figure)[figure] / row[figure])


def _rival(results: Results, row: Results, figure: str = "seconds_per_image") -> Results:
    """The fastest peer of the same precision, or of any if none has it, as none has `auto`.

    An exact row meets only exact peers.
    """
    peers: list[Results] = [each for each in results["rows"] if not _is_ours(each)]
    if row["lossy"]:
        return min(peers, key=lambda each: each[figure])
    peers = [each for each in peers if not each["lossy"]]
    alike = [each for each in peers if each["precision"] == row["precision"]] or peers
    return min(alike, key=lambda each: each[figure])


def _heading(results: Results) -> str:
    machine = results["hardware"]
    rates = (f"{max(each.values()):.0f} at {p}" for p, each in machine["matmul_gflops"].items())
    of_a_cpu = (
        f", {machine['instruction_set']}, {machine['threads']} threads, "
        f"matrix multiply in GFLOP/s: {', '.join(rates)}"
    )
    return (
        f"{results['model']}, {results['width']}x{results['height']}, {results['steps']} steps\n"
        f"{machine['name']}{of_a_cpu if machine['device'] == 'cpu' else ''}"
    )


def _cells(results: Results, row: Results) -> dict[str, str]:
    """By column."""

    def timed(figure: str) -> str:
        return f"{row[figure]:.3g} s, {speed(results, row, figure):.2f}x"

    cells = {
        "": row["name"],
        "precision": row["precision"],
        "an image": timed("seconds_per_image"),
        "without encoding": timed("unencoded_seconds"),
        "cold ready": f"{row['cold_ready_seconds']:.0f} s" if "cold_ready_seconds" in row else "-",
        "warm ready": f"{row['ready_seconds']:.0f} s",
        "peak RAM": f"{row['peak_rss_bytes'] / 1e9:.1f} GB",
        "PSNR": "reference" if row is results["rows"][0] else f"{row['psnr']:.0f} dB",
    }
    if "busy_share" in row:
        cells["peak on device"] = f"{row['peak_device_bytes'] / 1e9:.1f} GB"
        cells["device busy"] = f"{row['busy_share']:.0%}"
    return cells


def print_results(results: Results) -> None:
    print(_heading(results) + "\n")
    table = [_cells(results, row) for row in results["rows"]]
    output.print_table(tuple(table[0]), (tuple(each.values()) for each in table))
    if results["hardware"]["device"] != "cpu" and "device busy" not in table[0]:
        print("device memory and the busy share need CUDA, and: pip install nvidia-ml-py")
    for row in results["absent"]:
        print(f"{row['name']} at {row['precision']}: {row['reason']}")
    print("\nspeed is against the fastest peer; ready is from process start to a one-step image")
    for row in (each for each in results["rows"] if each["name"].endswith("by default")):
        peer = "{name} at {precision}".format(**_rival(results, row))
        print(f"default settings are {speed(results, row):.2f}x the fastest peer, {peer}")
    ours = next(filter(_is_ours, results["rows"]))
    print(f"engines ready from a warm cache: {ours['cached_engine_ready_seconds']:.1f} s")
    if "cold_engine_ready_seconds" in ours:
        print(f"engines ready from an empty cache: {ours['cold_engine_ready_seconds']:.0f} s")
        print(f"a build's peak memory: {ours['build_peak_rss_bytes'] / 1e9:.2f} GB")
    plans = (f"{name} {output.megabytes(size)}" for name, size in ours["plan_bytes"].items())
    print(f"plans: {', '.join(plans)}")
    for row in results["rows"]:
        if _is_ours(row) and "int8" in row["name"]:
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
        color=[_PEER if not _is_ours(row) else _LOSSY if row["lossy"] else _EXACT for row in rows],
    )
    labels = [f"{row['seconds_per_image']:.3g} s, {speed(results, row):.2f}×" for row in rows]
    axes.bar_label(bars, labels, padding=4)
    axes.margins(x=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Seconds an image, and speed against the fastest peer")
    figure.suptitle(_heading(results), fontsize=10, parse_math=False)
    figure.savefig(path, dpi=110)
