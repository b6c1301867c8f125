// Keeps a run's page live. Only `data-feed-state="live"` lets anything move, and only a fresh answer sets it.
"use strict";

const POLL = 1000;
const RETRY = 3000;
const STALE = 6000; // without an answer for this long, the page is not live
const QUIET = 8; // seconds without the courier, after which the page is not live either
const view = document.getElementById("view");
const trouble = document.getElementById("trouble");
const run = () => document.getElementById("run");
let heard = Date.now();
let reported = null; // when the courier last did, by this machine's clock
let timer = null;
let asking = false;
let over = run().dataset.phase === "ended";
let recheck = false; // an ended run is verified again when its tab comes back

function show(state, words) {
  view.dataset.feedState = state;
  const since = new Date(heard).toISOString().slice(11, 19);
  const text = words ? `${words} This is the run as it was at ${since} UTC.` : "";
  if (trouble.textContent !== text) trouble.textContent = text;
  trouble.hidden = !words;
}

// Shows the age of the courier's report, and says whether that is recent enough to be live.
function courierIsHeard() {
  const age = reported === null ? null : Math.max(0, Math.round((Date.now() - reported) / 1000));
  const line = document.getElementById("courier-age");
  if (line && age !== null) line.textContent = `The courier reported ${age} s ago`;
  return age !== null && age <= QUIET;
}

// Changes only what differs, so that focus, selection and open details stay.
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  news.forEach((child, n) => (olds[n] ? morph(olds[n], child) : old.append(child)));
  olds.slice(news.length).forEach((child) => child.remove());
}

function redraw(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html").getElementById("run");
  if (!fresh) throw new Error("not the run's fragment");
  const [focused, before] = [document.activeElement, run().dataset.summary];
  morph(run(), fresh);
  if (!focused.isConnected) {
    const heir = document.getElementById(focused.id) ?? document.getElementById("main");
    heir.focus({ preventScroll: true });
  }
  const { summary, phase } = run().dataset;
  if (summary !== before) document.getElementById("announcer").textContent = summary;
  over = phase === "ended";
}

async function poll() {
  clearTimeout(timer);
  if ((over && !recheck) || asking || document.hidden) return;
  asking = true;
  let pause = POLL;
  const asked = Date.now();
  try {
    const url = `${view.dataset.feed}?seen=${over ? "" : run().dataset.tag}`;
    const reply = await fetch(url, { signal: AbortSignal.timeout(5 * STALE), redirect: "error" });
    if ([401, 403, 404].includes(reply.status)) {
      over = true;
      recheck = false;
      return show("lost", "Your session has ended. For a new link, run “heldout console”.");
    }
    if (!reply.ok) {
      pause = RETRY;
      const cause = `The service answers, but cannot show the run now (status ${reply.status}).`;
      return show("lost", `${cause} Trying again.`);
    }
    const age = reply.headers.get("Courier-Age");
    reported = age ? asked - 1000 * age : null;
    if (reply.status !== 204) redraw(await reply.text());
    recheck = false;
    heard = asked; // an answer that was long on its way is as old as its question
    if (over) show("ended");
    else if (!document.hidden && Date.now() - heard < STALE) show(courierIsHeard() ? "live" : "quiet");
  } catch {
    pause = RETRY;
    show("lost", "The connection is lost. Trying again.");
  } finally {
    asking = false;
    timer = setTimeout(poll, pause);
  }
}

// Timers stop in a hidden tab and on a sleeping machine, so the age is read from the clock.
function watch() {
  if (!courierIsHeard() && view.dataset.feedState === "live") show("quiet");
  if (over || view.dataset.feedState === "lost") return;
  if (document.hidden || Date.now() - heard > STALE) {
    show("lost", "Not up to date: the tab slept, or the service is slow. Catching up.");
  }
}

setInterval(watch, POLL / 2);
document.addEventListener("visibilitychange", () => {
  recheck = over;
  watch();
  poll();
});
poll();
