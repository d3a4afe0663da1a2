// Adds a slider under each main limit. The field keeps the value, so any other can be typed.
"use strict";

for (const field of document.querySelectorAll("[data-stops]")) {
  const stops = ["", ...field.dataset.stops.split(" ")];
  const slider = Object.assign(document.createElement("input"), { type: "range", max: stops.length - 1 });
  slider.ariaLabel = `Slider: ${field.labels[0].textContent.trim()}`;
  const follow = () => {
    slider.value = Math.max(0, stops.findLastIndex((stop) => Number(stop) <= Number(field.value)));
    slider.ariaValueText = field.value || field.placeholder;
  };
  field.addEventListener("input", follow);
  slider.addEventListener("input", () => {
    field.value = stops[slider.value];
    follow();
  });
  // Not on "change", which each arrow key fires. From the keyboard, Enter sends the form.
  for (const release of ["mouseup", "touchend"]) slider.addEventListener(release, () => setTimeout(() => field.form.requestSubmit()));
  field.labels[0].after(slider);
  follow();
}
