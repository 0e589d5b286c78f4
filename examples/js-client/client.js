// Stores and retrieves content samples with the lookup that docs/protocol.md specifies.

import { Discv5 } from "@chainsafe/discv5";
import { ENR, SignableENR } from "@chainsafe/enr";
import { generateKeyPair } from "@libp2p/crypto/keys";
import { multiaddr } from "@multiformats/multiaddr";
import { Link } from "./link.js";
import {
  Answer,
  CONTENT,
  MAX_VALUE,
  NO_HINTS,
  PROTOCOL,
  Request,
  Style,
  Verdict,
  computeContentKey,
  parseEntry,
} from "./messages.js";

/** A get returns undefined once this many closest live participants lack the sample. */
const GET_PEER_COUNT = 20;
const MAX_QUERY_STEPS = 100;
const QUERY_TIMEOUT_MS = 60_000;

/** A client on 127.0.0.1. Its ENR has no `strew` entry, so it receives no store requests. */
export class Client {
  #discv5;
  #bootnode;
  #links = new Map();

  /** Joins the network of `bootnode`, the text of a participant's ENR. */
  static async start(bootnode) {
    const peer = ENR.decodeTxt(bootnode);
    if (!parseEntry(peer)) throw new Error("the bootnode's ENR has no strew entry");
    const privateKey = await generateKeyPair("secp256k1");
    const discv5 = Discv5.create({
      enr: SignableENR.createFromPrivateKey(privateKey),
      privateKey,
      bindAddrs: { ip4: multiaddr("/ip4/127.0.0.1/udp/0") },
      config: { enrUpdate: false },
    });
    await discv5.start();
    return new Client(discv5, peer);
  }

  constructor(discv5, bootnode) {
    this.#discv5 = discv5;
    this.#bootnode = bootnode;
  }

  stop() {
    return this.#discv5.stop();
  }

  /**
   * Stores `value` on the `copies` closest participants for `lease` seconds. Resolves to its key,
   * the ids of the `holders`, nearest first, and the `path` of ids that were queried, in order.
   */
  async put(value, { copies = 1, lease = 3600 } = {}) {
    if (value.length > MAX_VALUE) throw new RangeError(`a value has at most ${MAX_VALUE} bytes`);
    const key = computeContentKey(value);
    const query = new Query(key, this.#bootnode);
    const forcedPeers = new Set();

    for (const peer of query.selectPeers(copies)) {
      const peerCount = query.size;
      const among = forcedPeers.has(peer) ? 0 : copies + query.countCloserFailures(peer);
      try {
        const parameters = { kind: CONTENT, among, lease, hints: NO_HINTS };
        if (await this.#storeSample(query, peer, parameters, key, value)) query.markSettled(peer);
        else if (among === 0) throw new Error("the peer declines even with among = 0");
        else if (query.size === peerCount) forcedPeers.add(peer);
      } catch (error) {
        query.markFailed(peer, error);
      }
    }
    return { key, holders: query.findClosest(copies).map((peer) => peer.nodeId), path: query.path };
  }

  /** Resolves to the value of `key`, or to undefined if the closest participants do not hold it. */
  async get(key) {
    if (key.length !== 32) throw new RangeError("a key has 32 bytes");
    const query = new Query(key, this.#bootnode);

    for (const peer of query.selectPeers(GET_PEER_COUNT)) {
      const among = GET_PEER_COUNT + query.countCloserFailures(peer);
      try {
        const [found] = await this.#sendRequest(query, peer, "get", { among, limit: 0, hints: NO_HINTS, keys: [key] });
        const [value] = unwrapResponse(found, "found").values;
        if (value && !computeContentKey(value).equals(key)) throw new Error("the value does not match its key");
        if (value) return Buffer.from(value);
        query.markSettled(peer);
      } catch (error) {
        query.markFailed(peer, error);
      }
    }
    return undefined;
  }

  /** Sends KEYS, then SAMPLES if requested. True if `peer` holds the sample, false if it declines. */
  async #storeSample(query, peer, parameters, key, value) {
    const responses = await this.#sendRequest(query, peer, "keys", { ...parameters, style: Style.series, keys: [key] });
    const store = responses.find(({ type }) => type === "directions")?.value.store;
    const isSet = (bits) => bits.bitLen > 0 && bits.get(0);
    if (store && isSet(store.held)) return true;
    if (!store || !isSet(store.wanted)) return false;

    const [ack] = await this.#sendRequest(query, peer, "samples", { ...parameters, values: [value] });
    const [verdict] = unwrapResponse(ack, "ack").verdicts;
    if (verdict === Verdict.notResponders) return false;
    if (verdict !== Verdict.stored) throw new Error(`not stored: verdict ${verdict}`);
    return true;
  }

  /** Runs one exchange, and adds the CLOSER_NODES of its responses to `query`. */
  async #sendRequest(query, peer, type, request) {
    const encoded = await this.#getLink(peer).exchange(Request.encode(type, request), query.signal);
    const responses = encoded.map(Answer.decode);
    for (const { value } of responses) query.addRecords((value.closer ?? value).records);
    return responses;
  }

  #getLink(peer) {
    const name = `${peer.nodeId}/${peer.seq}`;
    if (!this.#links.has(name)) {
      const talk = (body) => this.#discv5.sendTalkReq(peer, body, PROTOCOL);
      this.#links.set(name, new Link(talk, parseEntry(peer).rate));
    }
    return this.#links.get(name);
  }
}

function unwrapResponse({ type, value }, expectedType) {
  if (type !== expectedType) throw new Error(`the response type is ${type}, expected ${expectedType}`);
  return value;
}

/** The participants that one operation knows, nearest to its key first. */
class Query {
  signal = AbortSignal.timeout(QUERY_TIMEOUT_MS);
  path = [];
  #key;
  #network;
  #peers;
  #settled = new Set();
  #failed = new Set();
  #lastError;

  constructor(key, bootnode) {
    this.#key = BigInt(`0x${Buffer.from(key).toString("hex")}`);
    this.#network = parseEntry(bootnode).network;
    this.#peers = [bootnode];
  }

  get size() {
    return this.#peers.length;
  }

  /** Yields the nearest unsettled peer until the `count` closest live ones are all settled. */
  *selectPeers(count) {
    for (let step = 0; step < MAX_QUERY_STEPS; step++) {
      const closest = this.findClosest(count);
      if (closest.length === 0) throw new Error(`no peer is left: ${this.#lastError?.message}`);
      const peer = closest.find((peer) => !this.#settled.has(peer));
      if (!peer) return;
      this.path.push(peer.nodeId);
      yield peer;
      this.signal.throwIfAborted();
    }
    throw new Error(`the query did not end in ${MAX_QUERY_STEPS} steps`);
  }

  findClosest(count) {
    return this.#peers.filter((peer) => !this.#failed.has(peer)).slice(0, count);
  }

  countCloserFailures(peer) {
    return this.#peers.slice(0, this.#peers.indexOf(peer)).filter((p) => this.#failed.has(p)).length;
  }

  markSettled(peer) {
    this.#settled.add(peer);
  }

  markFailed(peer, error) {
    this.#failed.add(peer);
    this.#lastError = error;
  }

  addRecords(records) {
    for (const peer of records.map(decodeVerifiedEnr)) {
      if (!peer?.ip || !peer.udp || parseEntry(peer)?.network !== this.#network) continue;
      if (!this.#peers.some(({ nodeId }) => nodeId === peer.nodeId)) this.#peers.push(peer);
    }
    const distance = (peer) => BigInt(`0x${peer.nodeId}`) ^ this.#key;
    this.#peers.sort((a, b) => (distance(a) < distance(b) ? -1 : 1));
  }
}

/** The ENR in `record`, or undefined if it is malformed or its signature is wrong. */
function decodeVerifiedEnr(record) {
  try {
    return ENR.decode(record);
  } catch {
    return undefined;
  }
}
