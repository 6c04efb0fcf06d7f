// Shows one target at a time, and marks a step in every panel when it is pointed at in one.
const tabs = [...document.querySelectorAll("nav button")];
const views = [...document.querySelectorAll("main")];

function show(chosen) {
  views.forEach((view, number) => {
    view.hidden = number !== chosen;
    tabs[number].setAttribute("aria-pressed", number === chosen);
  });
}

const stepOf = (event) => event.target.closest("[data-step]")?.dataset.step;

tabs.forEach((tab, number) => tab.addEventListener("click", () => show(number)));
for (const view of views) {
  view.addEventListener("pointerover", (event) => {
    view.querySelectorAll(".marked").forEach((part) => part.classList.remove("marked"));
    view.querySelectorAll(`[data-step="${stepOf(event)}"]`).forEach((part) => part.classList.add("marked"));
  });
  view.querySelector(".charts").addEventListener("click", (event) => {
    view.querySelector(`.row[data-step="${stepOf(event)}"]`)?.scrollIntoView({ block: "nearest" });
  });
}
show(0);
