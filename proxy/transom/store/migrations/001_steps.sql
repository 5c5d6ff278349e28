-- Valid in SQLite and PostgreSQL, once the three words in braces are replaced. Times are seconds since 1970.

CREATE TABLE conversations (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    model TEXT NOT NULL,
    api TEXT NOT NULL,
    started BIGINT NOT NULL,
    seen BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    windows BIGINT NOT NULL,
    used BIGINT NOT NULL,
    token_limit BIGINT,
    received BIGINT NOT NULL,
    forwarded BIGINT NOT NULL,
    cached BIGINT NOT NULL
);
CREATE INDEX conversations_seen ON conversations (seen);

-- data is a step as MessagePack.
CREATE TABLE steps (
    id {ROW_ID} PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    link BIGINT NOT NULL,
    data {BYTES} NOT NULL
);
CREATE INDEX steps_conversation ON steps (conversation);

-- The digests under which a later request finds a step.
CREATE TABLE proofs (
    digest BIGINT NOT NULL,
    step BIGINT NOT NULL REFERENCES steps ON DELETE CASCADE,
    PRIMARY KEY (digest, step)
) {KEY_ONLY};
CREATE INDEX proofs_step ON proofs (step);

-- The items that a response added to its parent's, as JSON without the brackets.
CREATE TABLE responses (
    step {ROW_ID} PRIMARY KEY REFERENCES steps ON DELETE CASCADE,
    name TEXT NOT NULL,
    parent BIGINT NOT NULL,
    items {BYTES} NOT NULL
);
CREATE INDEX responses_name ON responses (name);

-- A session that belongs to another's rollout has that one as its root.
CREATE TABLE rollouts (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    root TEXT NOT NULL,
    tokens BIGINT NOT NULL,
    seen BIGINT NOT NULL,
    PRIMARY KEY (tenant, id)
);
