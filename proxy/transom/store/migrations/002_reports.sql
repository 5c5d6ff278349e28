-- Handoffs that were prepared ahead, under the key that their step names. data is MessagePack.
CREATE TABLE handoffs (
    digest {ROW_ID} PRIMARY KEY,
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    data {BYTES} NOT NULL
);
CREATE INDEX handoffs_conversation ON handoffs (conversation);
