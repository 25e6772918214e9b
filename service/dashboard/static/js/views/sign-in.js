import { request } from "../api.js";
import { field } from "../components/fields.js";
import { h } from "../dom.js";
import { refresh } from "../router.js";
import { signIn } from "../session.js";

/** A header carries bytes, and the server compares them with the key's UTF-8. */
const asHeaderText = (key) => String.fromCharCode(...new TextEncoder().encode(key));

export function signInView(reason = "") {
  const input = h("input", {
    name: "key",
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
  });
  const remember = h("input", { type: "checkbox" });
  const message = h("p.danger", { role: "alert" }, reason);

  async function submit(event) {
    event.preventDefault();
    const key = asHeaderText(input.value.trim());
    try {
      await request("/v1/runs?limit=1", { key });
      signIn(key, { remember: remember.checked });
      refresh();
    } catch (error) {
      message.textContent =
        error.status === 401 ? "That is not this server's key." : `${error.error} ${error.hint}`;
      input.select();
    }
  }

  const help = [
    "The server's ",
    h("code", "TORCHKILN_API_KEY"),
    ". If none was set, the server printed one when it started.",
  ];
  const form = h(
    "form.card.stack.sign-in",
    { onsubmit: submit },
    h("h1", "Sign in"),
    field("API key", input, help),
    h("label.row", remember, "Stay signed in on this device"),
    message,
    h("button.primary", "Sign in"),
  );
  return { title: "Sign in", content: form };
}
