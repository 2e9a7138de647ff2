"""The rendering of the page, with as much detail as its limit of size allows."""

import datetime
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jinja2
from markupsafe import Markup

from randori.base.secrets import scrubbed
from randori.base.text import format_number, printable
from randori.base.version import __version__
from randori.reporting import charts, leagues, tables
from randori.reporting.charts import COLOURS, Chart, Series
from randori.reporting.groups import RunData, RunGroup
from randori.reporting.history import EVALUATION, RETURN, is_number
from randori.reporting.traces import trace_charts
from randori.reporting.videos import MAX_STEPS, EpisodeVideo

MAX_BYTES = 4_900_000
_MAIN_CHARTS = {
    RETURN: "Return in training",
    EVALUATION: "Return in evaluation",
    "validation_loss": "Validation loss",
}
# Counters, timings that have a chart of their own, and what a league's part shows.
_UNCHARTED = re.compile(
    r"iteration|updates|epoch|(|agent_|trained_|imagined_)steps|(|new_|window_)episodes"
    r"|.+_steps_per_second|(.+_)?seconds|.+[_/](min|max|count)|return_settled|stopped|stages_left"
    r"|(changes|lineages|policies|models)/.*|evaluation/episodes|best_.*"
)


class _Detail(NamedTuple):
    """A level of detail: the most of each thing that the page shows."""

    points: int  # In a headline curve.
    small_charts: int  # For each environment.
    environments: int  # That have any charts.
    leagues: int
    videos: int
    rows: int  # In a table.
    text: int  # Characters of a name or a value.


_DETAILS = (
    _Detail(300, 36, 100, 8, 12, 2000, 300),
    _Detail(150, 12, 50, 4, 4, 1000, 120),
    _Detail(100, 0, 20, 2, 2, 300, 80),
    _Detail(50, 0, 6, 1, 0, 60, 40),
)
MAX_LEAGUES, MAX_VIDEOS = _DETAILS[0].leagues, _DETAILS[0].videos


class ReportData(NamedTuple):
    """The report's content besides the runs' histories. Leagues and videos go by run name."""

    leagues: dict[str, leagues.League]
    videos: dict[str, EpisodeVideo]
    notes: list[str]


def render(by_env: Mapping[str, list[RunGroup]], data: ReportData) -> bytes:
    """The page as UTF-8, at the highest level of detail that fits in `MAX_BYTES`."""
    colours = 0
    for env_groups in by_env.values():
        best = {id(group) for group in sorted(env_groups, key=lambda g: -g.score)[:COLOURS]}
        for group in (group for group in env_groups if id(group) in best):
            group.colour = colours % COLOURS
            colours += 1
    for detail in _DETAILS:
        content = _render(list(by_env.values()), data, detail)
        if len(content) <= MAX_BYTES:
            break
    return content


def _render(sections: list[list[RunGroup]], data: ReportData, detail: _Detail) -> bytes:
    groups = [group for env_groups in sections for group in env_groups]
    shown_leagues = dict(list(data.leagues.items())[: detail.leagues])
    text = (
        _templates()
        .get_template("report.html")
        .render(
            detail=detail,
            is_reduced=detail is not _DETAILS[0],
            groups=groups,
            sections=[
                _section(env_groups, detail) for env_groups in sections[: detail.environments]
            ],
            leagues=shown_leagues,
            ratings={
                run.name: _ratings(run, shown_leagues[run.name].lineages, detail)
                for run in _runs(groups)
                if run.name in shown_leagues
            },
            videos=dict(list(data.videos.items())[: detail.videos]),
            notes=data.notes,
            made=datetime.datetime.now(datetime.UTC),
        )
    )
    return text.encode()


def _section(env_groups: list[RunGroup], detail: _Detail) -> dict[str, Any]:
    drawn = [group for group in env_groups if group.colour is not None]
    names = dict.fromkeys(name for run in _runs(drawn) for name in run.history.curves)
    headlines = [name for name in _MAIN_CHARTS if name in names]
    if len(headlines) > 1 and RETURN in headlines and _extremes(drawn, RETURN) == {0}:
        headlines.remove(RETURN)  # Self-play's wins and losses cancel.
    rest = (name for name in names if name not in _MAIN_CHARTS and not _UNCHARTED.fullmatch(name))
    varying = [name for name in rest if len(_extremes(drawn, name)) > 1]
    axes: tuple[Literal["steps", "seconds"], ...] = "steps", "seconds"
    return {
        "groups": env_groups,
        "drawn": drawn,
        "runs": _runs(env_groups),
        "changed": [run for run in _runs(env_groups) if tables.changes(run)],
        "headlines": [
            charts.chart(
                _MAIN_CHARTS[name], _series(drawn, name), by, detail.points, with_tooltips=True
            )
            for name in headlines
            for by in axes
        ],
        "others": [
            charts.chart(name, _series(drawn, name), "steps", detail.points // 2)
            for name in varying[: detail.small_charts]
        ],
        "uncharted": varying[detail.small_charts :],
    }


def _ratings(run: RunData, lineages: Sequence[str], detail: _Detail) -> Chart | None:
    found = [
        (n, name, run.history.curves.get(f"lineages/{name}/elo")) for n, name in enumerate(lineages)
    ]
    series = [Series(name, n % COLOURS, [curve], 1) for n, name, curve in found if curve]
    return charts.chart("Ratings (Elo)", series, "steps", detail.points, True) if series else None


def _series(groups: Iterable[RunGroup], name: str) -> list[Series]:
    found = []
    for group in groups:
        if curves := [run.history.curves[name] for run in group.runs if name in run.history.curves]:
            found.append(Series(group.letter, group.colour or 0, curves, len(group.runs)))
    return found


def _extremes(groups: Iterable[RunGroup], name: str) -> set[float]:
    """The ends of every curve's range."""
    values = (curve.values for series in _series(groups, name) for curve in series.curves)
    return {round(float(end), 12) for each in values for end in (each.min(), each.max())}


def _runs(groups: Iterable[RunGroup]) -> list[RunData]:
    return [run for group in groups for run in group.runs]


def template_environment(package: str) -> jinja2.Environment:
    """The templates of a `package`, in which users' text stays text and shows no secret."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        finalize=lambda v: _as_text(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


@functools.cache
def _templates() -> jinja2.Environment:
    templates = template_environment(__package__)
    templates.filters |= {"clip": _clipped, "figure": _figure, "duration": _duration}
    templates.globals |= {"tables": tables, "version": __version__, "lane": leagues.LANE_HEIGHT}
    templates.globals |= {"width": charts.WIDTH, "height": charts.HEIGHT, "colours": COLOURS}
    templates.globals |= {"max_video_steps": MAX_STEPS, "max_members": leagues.MAX_MEMBERS}
    templates.globals |= {"trace_charts": trace_charts}
    return templates


@jinja2.pass_context
def _clipped(context: Any, value: object, max_length: int | None = None) -> str:
    """Text that users wrote, with the middle taken out if it is long."""
    text = _as_text(str(value))
    half = min(max_length or 10**9, context["detail"].text) // 2
    return text if len(text) <= 2 * half else f"{text[:half]}…{text[-half:]}"


def _as_text(text: str) -> str:
    return printable(scrubbed(text))


def _figure(value: Any) -> str:
    return format_number(value if is_number(value) else None)


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:,.1f} {unit}"
