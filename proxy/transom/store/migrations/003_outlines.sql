-- outline is the outline of the step's request, as a MessagePack list of pieces. The pieces copy from the outline of
-- the step that outline_base names, or are the whole outline if that is 0. Steps of older formats have none.
ALTER TABLE steps ADD COLUMN outline_base BIGINT NOT NULL DEFAULT 0;
ALTER TABLE steps ADD COLUMN outline {BYTES};
