// Every page works without this. It adds the choice of theme, and refreshes what is marked as live.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const isDark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

// Replaces the element that has data-refresh-seconds, until the server leaves that attribute off.
function refreshLater() {
  const live = document.querySelector("[data-refresh-seconds]");
  if (!live) return;
  setTimeout(async () => {
    try {
      if (document.hidden || !getSelection().isCollapsed || live.querySelector(":focus-visible")) return;
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.getElementById(live.id);
      if (!fresh) throw new Error(response.statusText);
      live.replaceWith(fresh);
    } catch {
      live.classList.add("stale");
    } finally {
      refreshLater();
    }
  }, live.dataset.refreshSeconds * 1000);
}

addEventListener("DOMContentLoaded", () => {
  const button = document.querySelector("[data-switch-theme]");
  button.hidden = false;
  button.addEventListener("click", switchTheme);
  refreshLater();
});
