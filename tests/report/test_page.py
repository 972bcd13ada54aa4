"""The page and its words. The figures are fixtures."""

import base64
import hashlib
import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest

from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.events import Tried
from kopt_daemon.core.finding import Ceilings, Diagnosis, Headroom
from kopt_daemon.core.outcome import Check, Outcome, ShapeComparison, Timing
from kopt_daemon.core.run import Measurement, Offer
from kopt_daemon.core.wording import format_latency
from kopt_daemon.report import charts
from kopt_daemon.report.page import Page, render_page
from kopt_daemon.report.words import format_change

CEILINGS = Ceilings(bytes_per_second=4e12, fp32_per_second=5e13, launch_floor_us=2)


def timing(us):
    return Timing(shape={"n": 64}, median_us=us, interval_us=(us * 0.99, us * 1.01), samples=50, notes=("it is hot",))


def headroom(operations):
    return Headroom(
        limit="memory", fraction=0.25, best_us=100, bytes_moved=4e8, operations=operations, ceilings=CEILINGS
    )


def full_page(text):
    """Every section, with `text` wherever text comes from source, a compiler or a model."""
    device, now = DeviceFacts(id="0", name=text), datetime.now(UTC)
    row = ShapeComparison(shape={text: 1}, original=timing(900), candidate=timing(300), speedup=3, interval=(2.9, 3.1))
    checks = (Check(name=text, status="passed"), Check(name=text, status="not run", detail=text))
    outcome = Outcome(verdict="faster", reason=text, speedup=3, interval=(2.9, 3.1), shapes=(row,), checks=checks)
    outcome = outcome.model_copy(update={"flags": (text,), "steps": (text, text)})
    results = [("slower", 0.8), ("wrong", None), ("faster", 1.7), ("same", 1.0), ("faster", 3.0)]
    return Page(
        *(text, text, text, [text], [timing(400)], text),
        diagnosis=Diagnosis(shape={}, bound="memory", label=text, summary=text, headroom=headroom(8e8)),
        history=[
            Measurement(file=text, kernel=text, fingerprint=str(us), timing=timing(us), device=device, measured_at=now)
            for us in (1200, 900, 400)
        ],
        status=text,
        search_notes=[text],
        hint=text,
        steps=[text],
        trials=[
            Tried(run_id="r", version=number, author="model", method=text, verdict=verdict, speedup=gain, reason=text)
            for number, (verdict, gain) in enumerate(results, 1)
        ],
        offer=Offer(version=1, author="model", method=text, reasoning=text, changes=(), outcome=outcome),
    )


def structure(html):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [name for name, _ in attributes]))
    parser.feed(html)
    return tags


def test_foreign_text_adds_no_element_and_no_attribute():
    plain = structure(render_page(full_page("word")))
    assert structure(render_page(full_page('"></title><img src=x onerror=y><a href="command:z">'))) == plain
    assert [tag for tag, _ in plain].count("svg") == 4
    assert not {"script", "a", "img", "link"} & {tag for tag, _ in plain}


def test_a_result_names_its_compiler_flags_its_steps_and_what_disturbed_its_timing():
    html = render_page(full_page("word"))
    assert "Compiler flags: <code>word</code>" in html and "it runs <code>word, word</code>" in html
    assert html.count("Note: it is hot.") == 1


def test_the_policy_admits_the_pages_own_style_and_nothing_else():
    html = render_page(Page("k", "k.cu", "not timed"))
    style = re.search("<style>(.*)</style>", html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert f"default-src 'none'; style-src 'sha256-{digest}';" in html
    assert "<svg" not in html


@pytest.mark.parametrize("operations", [1.0, 8e8, 1e15])
def test_a_roofline_keeps_its_point_and_its_roof_inside_the_frame(operations):
    chart = charts.roofline_chart(headroom(operations))
    assert chart.marks[0].place == pytest.approx((operations / 4e8, operations / 400e-6))
    for x, y in [chart.marks[0].place, *chart.lines["roof"]]:
        assert charts.LEFT <= chart.x.at(x) <= charts.RIGHT
        assert charts.TOP <= chart.y.at(y) <= charts.BOTTOM


def test_a_kernel_with_no_arithmetic_has_no_roofline():
    assert charts.roofline_chart(headroom(0)) is None


@pytest.mark.parametrize(("us", "text"), [(2.345, "2.35 µs"), (99.96, "100 µs"), (999.7, "1.00 ms"), (2.5e6, "2.50 s")])
def test_latency_has_three_digits(us, text):
    assert format_latency(us) == text


@pytest.mark.parametrize(("speedup", "text"), [(3.519, "3.52× faster"), (1 / 1.18, "18% slower"), (1.001, "unchanged")])
def test_change(speedup, text):
    assert format_change(speedup) == text
