-- outline is the outline of the step's request, as a MessagePack list of pieces. The pieces copy from the outline of
-- the step that outline_base names, or are the whole outline if that is 0. Steps of older formats have none.
ALTER TABLE steps ADD COLUMN outline_base BIGINT NOT NULL DEFAULT 0;
ALTER TABLE steps ADD COLUMN outline {BYTES};

-- Each session that a conversation's own requests have named, as a salted digest. Its sub-agents are found under these.
CREATE TABLE sessions (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    session TEXT NOT NULL,
    PRIMARY KEY (conversation, session)
) {KEY_ONLY};

-- What has been forgotten in the last week: a conversation's id, or a digest of its owner. time is in milliseconds.
CREATE TABLE tombstones (
    name TEXT PRIMARY KEY,
    time BIGINT NOT NULL
) {KEY_ONLY};

-- The archive. data is the text of a message, a note or a handoff, as MessagePack, and digest is its hash.
CREATE TABLE archive_texts (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    digest BIGINT NOT NULL,
    data {BYTES} NOT NULL,
    PRIMARY KEY (conversation, digest)
);

-- changes says which texts a step adds to the archive of the step that base names, and which it takes away.
CREATE TABLE archive_steps (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    step BIGINT NOT NULL,
    base BIGINT NOT NULL,
    changes {BYTES} NOT NULL,
    PRIMARY KEY (conversation, step)
) {KEY_ONLY};

-- The step up to which the other conversations of a memory read this one. memory is a salted digest, or empty.
CREATE TABLE archive_heads (
    conversation TEXT PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
    step BIGINT NOT NULL,
    memory TEXT NOT NULL,
    session BIGINT NOT NULL,
    claim BIGINT NOT NULL,
    bytes BIGINT NOT NULL
) {KEY_ONLY};
CREATE INDEX archive_heads_memory ON archive_heads (memory, step) WHERE memory <> '';

-- Each call is weighed at its model's prices, in thousandths of a token. Earlier calls get the assumed prices.
ALTER TABLE tallies ADD COLUMN prompt_weight BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tallies ADD COLUMN whole_weight BIGINT NOT NULL DEFAULT 0;
ALTER TABLE tallies ADD COLUMN written_weight BIGINT NOT NULL DEFAULT 0;
UPDATE tallies SET prompt_weight = 100 * cached + 1250 * (prompt - cached),
    whole_weight = 100 * whole_cached + 1250 * (whole - whole_cached), written_weight = 5000 * written;

-- The newest messages of the errors that an incident stands for, one to a line. Only the archive stores them.
CREATE TABLE error_messages (
    incident {ROW_ID} PRIMARY KEY REFERENCES incidents ON DELETE CASCADE,
    lines TEXT NOT NULL
);
