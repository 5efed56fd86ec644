"""The command, and its page in a real browser."""

import html
import json
import re
import shutil
import subprocess

import pytest

import textmix
from textmix.inspection import page, tables
from textmix.inspection.report import inspect

HOSTILE = (
    "<script>document.title='ran'</script><img src=x onerror=alert(1)>\x1b[2J\x07\u202e{{ 7*7 }}"
)
PROBE = """<!DOCTYPE html><iframe src="report.html" width="1000" height="800"></iframe><pre></pre>
<script>
onload = () => {
  const page = frames[0].document, all = name => [...page.querySelectorAll(name)];
  const style = element => frames[0].getComputedStyle(element);
  const box = element => element.getBoundingClientRect();
  const top = box(page.querySelector("#rows")).top;
  all("details").forEach(each => each.open = true);
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    text: page.body.innerText,
    active: all("script, img, link, iframe, object, [src], [onerror]").length,
    links: all("a").every(each => page.querySelector(each.getAttribute("href"))),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    rowsTop: top,
    tasks: all("#tasks tbody tr").length,
    charts: all("figure svg").map(each => box(each).width),
    small: all("td svg path[style*='3b74b8']").filter(each => box(each).width).length,
    colours: [...all(".tokens")[0].children].map(e => style(e).backgroundColor),
    underlined: all(".tokens i").filter(e => style(e).borderBottomWidth != "0px").length,
  });
};
</script>"""


@pytest.fixture
def browse(tmp_path):
    """Returns a function that gives what a browser with no network makes of a report."""
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed.")

    def measure(report):
        (tmp_path / "report.html").write_text(page.as_html(report), encoding="utf-8")
        (tmp_path / "probe.html").write_text(PROBE)
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"]
        options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        options += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
        command = [browser, *options, (tmp_path / "probe.html").as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        return json.loads(html.unescape(re.search("<pre>(.*)</pre>", done.stdout, re.S)[1]))

    return measure


@pytest.mark.slow
def test_users_text_is_shown_and_never_acted_on(add, browse):
    key = "<b>$x^$</b>\x1b[31m"
    add("text", [{key: HOSTILE}] * 4, [textmix.preprocessors.tokenize])
    report = inspect("text", sequence_length={key: 300})
    text, seen = tables.as_text(report), browse(report)
    assert seen["title"] == "text: textmix inspect" and not seen["active"]
    assert seen["text"].count("<script>document.title='ran'</script>") > 3
    assert r"\x1b[2J\x07\u202e{{ 7*7 }}" in seen["text"]
    for shown in (text, seen["text"]):
        assert r"<b>$x^$</b>\x1b[31m" in shown and not set(shown) & set("\x1b\x07\u202e")
    assert len(set(seen["colours"])) == len(seen["colours"]) > 1


@pytest.mark.slow
def test_the_page_stays_readable_with_200_tasks(add, browse):
    names = [f"collection:{'a_long_name_' * (n % 8)}{n}" for n in range(200)]
    for number, name in enumerate(names):
        add(name, ["x" * (1 + (number + n) % 90) for n in range(5)])
    textmix.MixtureRegistry.add("many", {name: 1 + n for n, name in enumerate(names)})
    report = inspect("many", sequence_length={"targets": 64}, steps=1000)
    seen = browse(report)
    assert (seen["tasks"], seen["small"], seen["overflow"], seen["links"]) == (200, 200, 0, True)
    assert seen["rowsTop"] < 2400 and min(seen["charts"]) > 300 and "cut-off: 64" in seen["text"]
    segments = [each for row in report["rows"] for each in row[0]["segments"]]
    assert seen["underlined"] == sum(each["length"] for each in segments)
    assert len(tables.as_text(report).splitlines()) < 240


@pytest.mark.slow
def test_the_command_prints_json_alone_and_writes_the_page(python, tmp_path):
    (tmp_path / "own.py").write_text(
        "import tensorflow as tf, textmix\n"
        "def read(split, shuffle_files):\n"
        "    print('reading')\n"
        "    return tf.data.Dataset.from_tensor_slices({'targets': ['abc', 'd']})\n"
        "features = {'targets': textmix.Feature(textmix.ByteVocabulary())}\n"
        "steps = [textmix.preprocessors.tokenize_and_append_eos]\n"
        "source = textmix.FunctionDataSource(read, ['train'])\n"
        "textmix.TaskRegistry.add('own', source, features, steps)\n"
    )
    words = ["--module_import=own", "--tasks=own", "--sequence_length=targets=6", "--json"]
    words += ["--steps=3", "--batch_size=1", "--html=out/own.html"]
    report = json.loads(python("-m", "textmix", "inspect", *words).stdout)
    assert report["tasks"][0]["epochs"] == pytest.approx(3, rel=0.01)
    assert [each["kind"] for each in report["warnings"]] == ["source"]
    assert "Packed rows" in (tmp_path / "out" / "own.html").read_text()
