-- Handoffs that were prepared ahead, under the key that their step names. data is MessagePack.
CREATE TABLE handoffs (
    digest {ROW_ID} PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    data {BYTES} NOT NULL
);
CREATE INDEX handoffs_conversation ON handoffs (conversation);

-- head is the newest step of the main line, and depth the number of replies up to it. The model, the window and its
-- counts are the head's. end_user and session are salted digests, or empty. A sub-agent has its parent's session.
ALTER TABLE conversations ADD COLUMN head BIGINT NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN depth BIGINT NOT NULL DEFAULT 0;
ALTER TABLE conversations ADD COLUMN end_user TEXT NOT NULL DEFAULT '';
ALTER TABLE conversations ADD COLUMN session TEXT NOT NULL DEFAULT '';
ALTER TABLE conversations ADD COLUMN standing BIGINT NOT NULL DEFAULT 1;
UPDATE conversations SET head = coalesce((SELECT max(id) FROM steps WHERE conversation = conversations.id), 0);
CREATE INDEX conversations_session ON conversations (session) WHERE session <> '';

-- The sums of a Tally, for each model as LiteLLM's table names it. Requests of format 1 are in none.
CREATE TABLE tallies (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    model TEXT NOT NULL,
    provider TEXT NOT NULL,
    requests BIGINT NOT NULL,
    prompt BIGINT NOT NULL,
    cached BIGINT NOT NULL,
    whole BIGINT NOT NULL,
    whole_cached BIGINT NOT NULL,
    written BIGINT NOT NULL,
    with_cache_figures BIGINT NOT NULL,
    too_large BIGINT NOT NULL,
    PRIMARY KEY (conversation, model, provider)
) {KEY_ONLY};

-- The steps that hold an opening (opens = 1), a handoff or a note. Titles and searches read only these.
CREATE TABLE texts (
    step {ROW_ID} PRIMARY KEY REFERENCES steps ON DELETE CASCADE,
    conversation TEXT NOT NULL,
    opens BIGINT NOT NULL
);
CREATE INDEX texts_conversation ON texts (conversation, opens, step);
INSERT INTO texts SELECT s.id, c.id, 1 FROM conversations c JOIN steps s ON s.conversation = c.id
WHERE c.windows > 1 AND s.link = 0;

-- Failed and unmanaged requests, and failed handoffs. Those that are alike share a row.
CREATE TABLE incidents (
    digest {ROW_ID} PRIMARY KEY,
    kind TEXT NOT NULL,
    cause TEXT NOT NULL,
    status BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    model TEXT NOT NULL,
    conversation TEXT NOT NULL,
    seen BIGINT NOT NULL,
    times BIGINT NOT NULL
);
