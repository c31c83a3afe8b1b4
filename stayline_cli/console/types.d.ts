// Types for `make lint-js`. Browsers never load this file.

// The replies of the admin port's JSON API.

interface Status {
  here: string;
  shards: number;
  unreachable_shards: number;
}

interface Member {
  name: string;
  state: string;
  sessions: number;
  admin: string | null;
}

interface WorkerMember extends Member {
  model: string;
  slots: number;
  used: number;
  adapter_version: string | null;
  weight: number | null;
}

interface ModelCensus {
  model: string;
  is_pool: boolean;
  sessions: { active: number; detached: number; queued: number };
  slots: number;
  longest_wait_ms: number;
}

interface Fleet {
  here: string;
  needs_key: boolean;
  gateways: (Member & { url: string | null })[];
  workers: WorkerMember[];
  models: ModelCensus[];
}

interface DrainPreview {
  sessions: number;
  others: number;
  free_slots: number | null;
  cannot_resume: number | null;
}

interface Summary {
  id: string;
  model: string;
  tenant: string;
  state: "queued" | "active" | "detached" | "ended";
  generation: number;
  term: number;
  gateway: string | null;
  worker: string | null;
  reason: string | null;
  metadata: Record<string, string>;
}

interface SessionPage {
  sessions: Summary[];
  more_after: string | null;
}

interface Moment {
  at: string;
  event: string;
  where: string | null;
  why: string | null;
  generation: number;
  term: number;
}

interface Turn {
  response: string;
  at: string;
  speech_end_ms: number | null;
  transcript_ms: number | null;
  first_token_ms: number | null;
  first_output_ms: number | null;
  first_audio_ms: number | null;
  done_ms: number | null;
  status: string | null;
}

interface Line {
  role: "system" | "user" | "assistant" | "tool";
  text: string;
  generated?: string;
  incomplete?: boolean;
  name?: string;
  arguments?: string;
}

interface Session extends Summary {
  purged_at?: string | null;
  timeline: Moment[];
  turns: Turn[];
}
