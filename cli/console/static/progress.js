// Moves the bar without reloading the page, which would take the focus off its button.
"use strict";

async function watch() {
  const shown = document.getElementById("progress");
  try {
    // A result is given once, so only the page itself may follow the redirect to it.
    const response = await fetch(shown.dataset.job, { redirect: "manual" });
    if (response.status !== 202) return location.replace(shown.dataset.job + location.hash);
    shown.replaceWith(new DOMParser().parseFromString(await response.text(), "text/html").getElementById("progress"));
  } catch {
    shown.classList.add("stale");
  }
  setTimeout(watch, 1000);
}

setTimeout(watch, 500);
