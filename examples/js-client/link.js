// Exchanges with one peer: request fragmentation, response reassembly, pacing and retries.

import { randomInt } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { MAX_PARTS, PUSH_CHUNK, REASONS, Refusal, Reply, encodeFrameBody } from "./messages.js";

const MAX_SENDS_PER_FRAME = 8;
const MAX_TIMEOUTS_PER_FRAME = 3;
const MAX_EXCHANGE_ATTEMPTS = 3;
const BACKOFF_MS = 50;
const MAX_WAIT_MS = 10_000;
/** The largest body that fits in a handshake packet with a 300-byte ENR. */
const MAX_HANDSHAKE_BODY = 1074 - 300;

/** The responder no longer has the exchange, so it must be restarted. */
class UnknownExchangeError extends Error {}

export class Link {
  #talk;
  #sendIntervalMs;
  #nextSendAt = 0;
  #nextId = randomInt(2 ** 32);
  #sessionOpen = false;

  /**
   * @param talk sends the body of a TALK_REQ and resolves to the body of the TALK_RESP
   * @param rate the packets per second that the peer allows, or 0 for no limit
   */
  constructor(talk, rate = 0) {
    this.#talk = talk;
    this.#sendIntervalMs = rate ? 1000 / rate : 0;
  }

  /** Sends an encoded request. Resolves to the encoded responses: several for a series, else one. */
  async exchange(request, signal) {
    for (let attempt = 0; attempt < MAX_EXCHANGE_ATTEMPTS; attempt++) {
      try {
        const id = this.#allocateId();
        return await this.#pull(id, await this.#push(id, request, signal), signal);
      } catch (error) {
        if (!(error instanceof UnknownExchangeError)) throw error;
      }
    }
    throw new Error("the peer repeatedly reports an unknown exchange");
  }

  #allocateId() {
    return this.#nextId++ >>> 0;
  }

  /** Resolves to the first reply that is not "received". */
  async #push(id, request, signal) {
    const total = Math.max(1, Math.ceil(request.length / PUSH_CHUNK));
    for (let index = 0; index < total; index++) {
      const chunk = request.subarray(index * PUSH_CHUNK, (index + 1) * PUSH_CHUNK);
      const reply = await this.#send(encodeFrameBody("push", { id, index, total, chunk }), signal);
      if (reply.type !== "received") return reply;
    }
    throw new UnknownExchangeError();
  }

  async #pull(id, firstReply, signal) {
    const pull = (index) => this.#send(encodeFrameBody("pull", { id, index }), signal);
    // This client has no uTP, and declines a stream by pulling slices from index 0.
    const first = firstReply.type === "stream" ? await pull(0) : firstReply;
    const { total } = first.value;
    if (!(total >= 1 && total <= MAX_PARTS)) throw new Error("the reply does not start a response");

    const chunks = [];
    for (let index = 0; index < total; index++) {
      const { type, value } = index === 0 ? first : await pull(index);
      if (type !== first.type || value.index !== index || value.total !== total) {
        throw new Error(`the reply is not part ${index} of ${total}`);
      }
      chunks.push(value.chunk);
    }
    return first.type === "series" ? chunks : [Buffer.concat(chunks)];
  }

  /** Sends one frame until it gets a reply other than "busy". Throws on any other refusal. */
  async #send(body, signal) {
    let timeoutCount = 0;
    for (let sendCount = 0; sendCount < MAX_SENDS_PER_FRAME && timeoutCount < MAX_TIMEOUTS_PER_FRAME; sendCount++) {
      if (!this.#sessionOpen && body.length > MAX_HANDSHAKE_BODY) {
        await this.#push(this.#allocateId(), new Uint8Array(), signal);
      }
      await this.#waitForSendTime(signal);
      const bytes = await this.#talk(body).catch(() => undefined);
      this.#sessionOpen = bytes !== undefined;
      if (!bytes?.length) {
        if (!bytes) timeoutCount++;
        this.#delayNextSend(BACKOFF_MS * 2 ** sendCount);
        continue;
      }

      const reply = Reply.decode(bytes);
      if (reply.type !== "refused") return reply;
      const { type, value } = Refusal.toNamed(reply.value);
      if (type === "version") throw new Error(`refused: the peer speaks version ${value}`);
      if (type === "busy") this.#delayNextSend(value);
      else if (REASONS[value] === "unknown exchange") throw new UnknownExchangeError();
      else throw new Error(`refused: ${REASONS[value] ?? `reason ${value}`}`);
    }
    throw new Error("the peer times out or stays busy");
  }

  #delayNextSend(ms) {
    this.#nextSendAt = Math.max(this.#nextSendAt, performance.now() + ms);
  }

  async #waitForSendTime(signal) {
    signal?.throwIfAborted();
    const wait = Math.max(0, this.#nextSendAt - performance.now());
    if (wait > MAX_WAIT_MS) throw new Error(`the peer is busy for ${Math.ceil(wait)} ms`);
    this.#nextSendAt = performance.now() + wait + this.#sendIntervalMs;
    if (wait > 0) await sleep(Math.ceil(wait), undefined, { signal });
  }
}
