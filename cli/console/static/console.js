// Every page works without this. It adds the choice of theme, and refreshes what is marked as live.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const isDark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

const FIELDS = "input:not([type=hidden]), select, textarea";

// Whether replacing `live` would take away what the reader has selected, opened or typed.
function isInUse(live) {
  return !getSelection().isCollapsed || live.querySelector(`[data-edited], [data-opened][open], :is(${FIELDS}):focus`) !== null;
}

// A reader who uses the keyboard keeps their place.
function replace(live, fresh) {
  const focused = document.activeElement;
  const alike = (within) => [...within.querySelectorAll(focused.localName)].filter((each) => each.getAttribute("href") === focused.getAttribute("href"));
  const place = alike(live).indexOf(focused);
  live.replaceWith(fresh);
  alike(fresh)[place]?.focus({ preventScroll: true });
}

// Replaces the element that has data-refresh-seconds, until the server leaves that attribute off.
function refreshLater() {
  const live = document.querySelector("[data-refresh-seconds]");
  if (!live) return;
  const isPaused = () => live.classList.toggle("paused", isInUse(live));
  setTimeout(async () => {
    try {
      if (document.hidden || isPaused()) return;
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.getElementById(live.id);
      if (!fresh) throw new Error(response.statusText);
      if (!isPaused()) replace(live, fresh);
    } catch {
      live.classList.add("stale");
    } finally {
      refreshLater();
    }
  }, live.dataset.refreshSeconds * 1000);
}

addEventListener("input", ({ target }) => target.toggleAttribute("data-edited", true));
addEventListener("click", ({ target }) => target.closest("summary")?.parentElement.toggleAttribute("data-opened", true));
addEventListener("DOMContentLoaded", () => {
  const button = document.querySelector("[data-switch-theme]");
  button.hidden = false;
  button.addEventListener("click", switchTheme);
  refreshLater();
});
