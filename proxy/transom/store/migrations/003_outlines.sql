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
