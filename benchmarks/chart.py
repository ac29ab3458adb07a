"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(ratios: dict[tuple[str, str], float], path: str | Path) -> None:
    """A panel for each job, and a bar for each shape."""
    jobs = list(dict.fromkeys(job for job, _ in ratios))
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    panels = figure.subplots(1, len(jobs), sharex=True, sharey=True)
    for job, panel in zip(jobs, panels, strict=True):
        found = {shape: ratio for (name, shape), ratio in ratios.items() if name == job}
        bars = panel.barh(list(found), list(found.values()), color="#2b6cb0", height=0.65)
        panel.bar_label(bars, fmt="%.1fx", padding=3)
        panel.axvline(1, color="#c05621", linewidth=1.2)
        panel.set(title=job, xticks=[], xlim=(0, 1.25 * max(ratios.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Speed over the fastest of PyTorch, torch.compile, JAX and SciPy (the line)")
    figure.savefig(path, dpi=110)
