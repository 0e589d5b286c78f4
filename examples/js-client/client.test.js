import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { after, before, describe, it } from "node:test";
import { Client } from "./client.js";
import { Link } from "./link.js";
import { Answer, Frame, NO_HINTS, Reply, Request, computeContentKey, encodeFrameBody } from "./messages.js";

const hex = (bytes) => `0x${Buffer.from(bytes).toString("hex")}`;
const unhex = (text) => Buffer.from(text.replace(/^0x/, ""), "hex");

describe("the test vectors of the protocol document", () => {
  const document = readFileSync(new URL("../../docs/protocol.md", import.meta.url), "utf8");
  const readVector = (name) => unhex(document.match(new RegExp(`^${name} = ([0-9a-f]+)$`, "m"))[1]);
  const [abc, de] = [Buffer.from("abc"), Buffer.from("de")];

  it("match the client's encoding", () => {
    const keys = [computeContentKey(abc)];
    const hints = { scope: 4, neighbours: 7, known: [0x04030201] };
    const parameters = { kind: 0, among: 3, lease: 86_400 };
    const encoded = {
      key: keys[0],
      push: encodeFrameBody("push", { id: 7, index: 1, total: 2, chunk: abc }),
      pull: encodeFrameBody("pull", { id: 7, index: 1 }),
      keys: Request.encode("keys", { ...parameters, style: 1, hints, keys }),
      samples: Request.encode("samples", { ...parameters, hints: NO_HINTS, values: [abc, de] }),
      get: Request.encode("get", { among: 3, limit: 1168, hints, keys }),
    };
    for (const [name, bytes] of Object.entries(encoded)) assert.equal(hex(bytes), hex(readVector(name)), name);
  });

  it("are decoded by the client", () => {
    const decodeResponse = (name) => Answer.decode(readVector(name)).value;
    assert.deepEqual(Reply.decode(readVector("stream")), { type: "stream", value: 5000 });
    assert.deepEqual(decodeResponse("closer_nodes").records.map(hex), ["0xc180"]);
    assert.deepEqual(decodeResponse("directions").store.wanted.toBoolArray(), [true, false, false]);
    assert.deepEqual(decodeResponse("ack").verdicts, [0, 1]);
    assert.deepEqual(decodeResponse("found").values.map(hex), [abc, de].map(hex));
  });
});

describe("a link to a scripted peer", () => {
  const request = Buffer.from("?");
  const busy = (ms) => Reply.encode("refused", { selector: 1, value: ms });
  const reason = (code) => Reply.encode("refused", { selector: 2, value: code });
  const part = (type, index, total, text) => Reply.encode(type, { index, total, chunk: Buffer.from(text) });

  /** Runs an exchange with a peer that returns `replies` in order. */
  async function runExchange(replies, bytes = request) {
    const frames = [];
    const link = new Link(async (body) => {
      frames.push({ ...Frame.decode(body.subarray(1)).value, at: performance.now() });
      return replies.shift();
    });
    const responses = await link.exchange(bytes);
    return { frames, responses: responses.map((response) => Buffer.from(response).toString()) };
  }

  it("sends the same frame again after busy and after an empty response", async () => {
    const { frames, responses } = await runExchange([busy(200), new Uint8Array(), part("slice", 0, 1, "a")]);
    assert.deepEqual(responses, ["a"]);
    assert.equal(new Set(frames.map(({ id }) => id)).size, 1);
    assert.ok(frames[1].at - frames[0].at >= 195);
  });

  it("rejects when the peer stays busy or refuses", async () => {
    await assert.rejects(runExchange(Array(20).fill(busy(1))), /stays busy/);
    await assert.rejects(runExchange([busy(2 ** 32 - 1)]), /is busy for/);
    await assert.rejects(runExchange([reason(7)]), /refused: denied/);
  });

  it("pulls slices instead of a stream, and returns the parts of a series separately", async () => {
    const parts = (type) => [part(type, 0, 2, "a"), part(type, 1, 2, "b")];
    assert.deepEqual((await runExchange([Reply.encode("stream", 2), ...parts("slice")])).responses, ["ab"]);
    assert.deepEqual((await runExchange(parts("series"))).responses, ["a", "b"]);
  });

  it("restarts with a new id after unknown exchange", async () => {
    const { frames, responses } = await runExchange([part("slice", 0, 2, "a"), reason(4), part("slice", 0, 1, "b")]);
    assert.deepEqual(responses, ["b"]);
    assert.notEqual(frames[2].id, frames[0].id);
  });

  it("opens a session before a frame that does not fit a handshake", async () => {
    const replies = [part("slice", 0, 1, ""), Reply.encode("received", 0), part("slice", 0, 1, "a")];
    const { frames } = await runExchange(replies, randomBytes(1160));
    assert.deepEqual(frames.map(({ chunk }) => chunk.length), [0, 1159, 1]);
  });
});

describe("a client on a testnet of 100 nodes", { timeout: 300_000 }, () => {
  let child, testnet, client;

  async function callRpc(method, ...params) {
    const response = await fetch(testnet.rpc[0], {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ jsonrpc: "2.0", id: 1, method, params }),
      signal: AbortSignal.timeout(30_000),
    });
    const { result, error } = await response.json();
    assert.ifError(error);
    return result;
  }

  before(async () => {
    assert.ok(process.env.STREW, "set STREW to the path of the strew binary");
    const args = ["testnet", "up", "--nodes", "100", "--json"];
    child = spawn(process.env.STREW, args, { stdio: ["ignore", "pipe", "inherit"] });
    const [line] = await Promise.race([
      once(createInterface({ input: child.stdout }), "line", { signal: AbortSignal.timeout(120_000) }),
      once(child, "exit").then(([code]) => assert.fail(`the testnet ended with status ${code}`)),
    ]);
    testnet = JSON.parse(line);
    client = await Client.start(testnet.bootnodes[0]);
  });

  after(async () => {
    child?.kill("SIGKILL");
    await client?.stop();
  });

  for (const [name, size] of [["a small sample", 100], ["a sample of several packets", 20_000]]) {
    it(`stores ${name} that strew_get returns`, async () => {
      // The bootnode is the closest node to about one key in 100, and then the lookup has one hop.
      for (let attempt = 0; attempt < 10; attempt++) {
        const value = randomBytes(size);
        const { key, path } = await client.put(value);
        const [result] = await callRpc("strew_get", [hex(key)]);
        assert.equal(result.status, "found");
        assert.equal(result.value, hex(value));
        if (new Set(path).size >= 2) return;
      }
      assert.fail("no lookup queried a peer other than the bootnode");
    });

    it(`reads ${name} that strew_put stored`, async () => {
      const value = randomBytes(size);
      const [{ key }] = await callRpc("strew_put", [hex(value)]);
      assert.deepEqual(await client.get(unhex(key)), value);
    });
  }

  it("finds no sample for an unknown key", async () => {
    assert.equal(await client.get(randomBytes(32)), undefined);
  });
});
