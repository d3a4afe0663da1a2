import html
import re

from ledger import Limits
from tests.cli.console.site import PHONE, words
from tests.cli.scenes import ask, loop, one_store, play, rewrite


def three_steps(run, model="house"):
    for _ in range(3):
        ask(run, model)


def test_it_gives_the_commands_answer_with_links_to_the_runs(book, site, cli):
    good = play(book, three_steps, name="<b>good")
    looping = play(book, loop, Limits(loop_threshold=6))
    short = play(book)
    viewer = site.client("viewer")

    page = viewer.get("/whatif?max_steps=2")

    _, verdict, saving = cli("whatif", "--set", "max_steps=2").out.splitlines()[:3]
    assert verdict in words(page) and saving.removeprefix("That ") in words(page)
    assert "Money saved $0.001 Good runs lost 1 Would halt 2 Stay the same 1" in words(page)
    lost, others = page.text.split('id="good"')[1].split('id="others"')
    assert f"/runs/{good}" in lost and f"/runs/{looping}" in others
    assert short not in page.text and "<b>" not in page.text
    assert "1 of 2 runs would halt" in words(viewer.get("/whatif?max_steps=2&name=agent"))
    assert "No run to try it on" in viewer.get("/whatif?max_steps=2&name=nobody").text


@one_store
def test_it_says_what_is_unknown_or_left_out(book, db, site):
    play(book, three_steps)
    play(book, lambda run: three_steps(run, "mystery"), name="unpriced")
    rewrite(db, play(book, three_steps), b"house", b"mouse", rehash=False)

    for query, expected in {
        "max_steps=1": "Money saved at least $0.0004",
        "max_steps=1&name=unpriced": "Money saved unknown",
        "max_steps=1&name=unpriced&status=completed": "1 of 3 unknown",
        "max_steps=1,3": "1 at least $0.0004 2 2 0 4 440 3 $0.00 0 0",
        "max_cost=5": "1 run would be refused only because a model had no price",
        "max_cost=0": "max_cost=0 turns that limit off",
        "max_steps=9": "This leaves out 1 damaged run",
        "set=tools.serch.max_calls=1": "none of these runs called a tool 'serch'",
    }.items():
        assert expected in words(site.client().get(f"/whatif?{query}"))


@one_store
def test_a_mistake_keeps_the_form(site):
    for name, value in ("max_steps", "many"), ("set", "max_stops=1"), ("since", "soon"):
        page = site.client().get("/whatif", params={name: value})
        assert page.status_code == 400
        assert f'value="{value}"' in page.text and "--set" not in page.text


@one_store
def test_suggested_limits_lead_to_their_trial(book, site, cli):
    viewer = site.client("viewer")
    assert "Too little history" in viewer.get("/whatif/advice").text
    for _ in range(20):
        play(book, three_steps)
    (advice,) = cli("advise", "--json").json["routes"]

    link = re.search(r'href="([^"]*)">Try these', viewer.get("/whatif/advice?max_steps=1").text)
    trial = words(viewer.get(html.unescape(link[1])))

    assert advice["limits"] and "No new halt. 20 of 20 runs" in trial
    assert all(f"{name}={value}" in trial for name, value in advice["limits"].items())


@one_store
def test_moving_a_slider_in_a_browser(book, site, browser):
    good = play(book, three_steps)
    with site.page(browser, "viewer", viewport=PHONE) as page:
        page.goto("/whatif")
        for key in "ArrowRight", "ArrowRight", "Enter":
            page.get_by_label("Slider: Steps").press(key)

        assert page.locator("#saved").inner_text() == "$0.0002"
        assert "max_steps=2&" in page.url
        assert page.locator("#good a").get_attribute("href") == f"/runs/{good}"
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.get_by_label("Slider: Steps").click()
        page.get_by_text("No new halt").wait_for()
