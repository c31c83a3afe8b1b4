// Makes a call for a test. The microphone repeats a sentence, and `speak` lets one turn through.

const seen = [];
const errors = [];
let track = null;
let energy = null;
let hangUp = null;

const openMicrophone = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  const stream = await openMicrophone(wanted);
  [track] = stream.getAudioTracks();
  track.enabled = false;
  return stream;
};

let peer = null;
window.RTCPeerConnection = class extends RTCPeerConnection {
  constructor(configuration) {
    super(configuration);
    peer = this;
  }
};

async function receivedEnergy() {
  const reports = [...(await peer.getStats()).values()];
  return reports.find(({ type }) => type === "inbound-rtp")?.totalAudioEnergy ?? 0;
}

function note(event) {
  if (event.type === "input_audio_buffer.speech_stopped") track.enabled = false;
  if (event.type === "error") errors.push(JSON.stringify(event));
  seen.push(event);
}

async function callWithAgents(url, apiKey) {
  const { RealtimeAgent, RealtimeSession } = await import("/agents/openai-realtime-agents.mjs");
  const session = new RealtimeSession(new RealtimeAgent({ name: "assistant" }), { tracingDisabled: true });
  session.on("transport_event", note);
  session.on("error", (error) => errors.push(JSON.stringify(error)));
  await session.connect({ url, apiKey });
  [energy, hangUp] = [receivedEnergy, () => session.close()];
  return session.transport.callId;
}

async function callWithStayline(transport, urls) {
  const options = { model: "scripted", session: { instructions: "Be brief." } };
  let call;
  if (transport === "webrtc") {
    call = await (await import("/stayline/webrtc.js")).connect(urls, options);
    energy = receivedEnergy;
  } else {
    const sound = new (await import("/stayline/audio.js")).Sound();
    Object.assign(options.session, { audio: sound.formats, turn_detection: { type: "server_vad" } });
    call = await (await import("/stayline/stayline.js")).connect(urls, options);
    let played = 0;
    const start = AudioBufferSourceNode.prototype.start;
    AudioBufferSourceNode.prototype.start = function (when) {
      this.addEventListener("ended", () => played++);
      start.call(this, when);
    };
    energy = () => played;
    await sound.join(call);
  }
  call.on("event", note);
  hangUp = () =>
    new Promise((resolve) => {
      call.on("end", ({ reason }) => resolve(reason));
      call.close();
    });
  return call.session.id;
}

Object.assign(window, {
  seen,
  errors,
  callWithAgents,
  callWithStayline,
  speak: () => (track.enabled = true),
  energy: () => energy(),
  hangUp: () => hangUp(),
});
