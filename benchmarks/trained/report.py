"""The tables of accuracy on trained weights."""

from __future__ import annotations

from benchmarks.report import Report
from benchmarks.results import Json
from torch_tunedops.cli.table import table

LABELS = {
    "float32": "float32",
    "bf16": "bf16",
    "fp8": "Our fp8",
    "torchao-fp8": "torchao's fp8",
    "int8": "Our int8",
    "torchao-int8": "torchao's int8",
}
_FIGURES = {
    "relative_l2": ("Relative L2 error", "{:.4f}"),
    "mean_cosine": ("Mean cosine of a token", "{:.5f}"),
    "worst_class_cosine": ("Worst cosine of a class token", "{:.5f}"),
    "perplexity": ("Perplexity", "{:.3f}"),
    "divergence": ("KL divergence, nats a token", "{:.4f}"),
    "same_token": ("Same likeliest token", "{:.1%}"),
    "mean_psnr": ("Mean PSNR, dB", "{:.1f}"),
    "worst_psnr": ("Worst PSNR, dB", "{:.1f}"),
}


def _model(row: Json) -> str:
    fields = list(row["contenders"]["bf16"])
    lines = [
        [LABELS[name], *(_FIGURES[field][1].format(entry[field]) for field in fields)]
        for name, entry in row["contenders"].items()
        if entry
    ]
    about = f"{row['name']}: {row['inputs']}. {row['linears']} linears, {row['share']:.0%} of the weights, are 8-bit."
    return f"{about}\n\n{table(['Linears', *(_FIGURES[field][0] for field in fields)], lines)}"


_SECTIONS = {"trained": ("Accuracy", lambda rows: "\n\n".join(map(_model, rows)))}
REPORT = Report("8-bit linears with trained weights", _SECTIONS, LABELS, ())
