// A classic, blocking script, so that a chosen theme applies before the first paint.
{
  const STORAGE_KEY = "torchkiln.theme";
  const root = document.documentElement;
  const isDark = () =>
    root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;

  root.dataset.theme = localStorage.getItem(STORAGE_KEY) ?? "";
  addEventListener("DOMContentLoaded", () => {
    const button = document.getElementById("theme");
    button.ariaPressed = isDark();
    button.addEventListener("click", () => {
      root.dataset.theme = isDark() ? "light" : "dark";
      localStorage.setItem(STORAGE_KEY, root.dataset.theme);
      button.ariaPressed = isDark();
    });
  });
}
