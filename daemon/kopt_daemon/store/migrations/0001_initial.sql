-- A released migration never changes: add the next number instead.
-- Columns hold what queries filter on. `data` holds the whole value as JSON, so a new field with a default needs
-- no migration.

-- File texts, stored once however many measurements and versions share them.
CREATE TABLE texts (
    digest TEXT PRIMARY KEY,
    text TEXT NOT NULL
);

CREATE TABLE kernels (
    id INTEGER PRIMARY KEY,
    file TEXT NOT NULL,
    name TEXT NOT NULL,
    UNIQUE (file, name)
);

-- A kernel's history is each ancestor's measurements up to `until_id`. Every kernel is its own ancestor, without end.
CREATE TABLE ancestry (
    kernel_id INTEGER NOT NULL REFERENCES kernels,
    ancestor_id INTEGER NOT NULL REFERENCES kernels,
    until_id INTEGER NOT NULL,
    PRIMARY KEY (kernel_id, ancestor_id)
) WITHOUT ROWID;

CREATE TABLE measurements (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kernel_id INTEGER NOT NULL REFERENCES kernels,
    fingerprint TEXT NOT NULL,
    device TEXT NOT NULL,
    shape TEXT NOT NULL,
    -- Changes when the kernel's dimensions or annotated shapes do, which makes `shape` a poor default.
    shape_basis TEXT NOT NULL,
    measured_at TEXT NOT NULL,
    text_digest TEXT NOT NULL REFERENCES texts,
    data TEXT NOT NULL
);
CREATE INDEX measurements_by_kernel ON measurements (kernel_id);
CREATE INDEX measurements_by_device ON measurements (kernel_id, device);
CREATE INDEX measurements_by_fingerprint ON measurements (fingerprint);
CREATE UNIQUE INDEX measurements_once ON measurements (kernel_id, fingerprint, measured_at, device, shape);

-- The latest diagnosis of each version. Its line numbers refer to `text_digest`.
CREATE TABLE diagnoses (
    fingerprint TEXT NOT NULL,
    device TEXT NOT NULL,
    shape TEXT NOT NULL,
    text_digest TEXT NOT NULL REFERENCES texts,
    data TEXT NOT NULL,
    PRIMARY KEY (fingerprint, device, shape)
);

CREATE TABLE runs (
    run_id TEXT PRIMARY KEY,
    file TEXT NOT NULL,
    kernel TEXT NOT NULL,
    started_at TEXT NOT NULL,
    -- The version that passed the whole gate, if one did.
    accepted_version INTEGER,
    settings TEXT NOT NULL,
    shapes TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX runs_by_time ON runs (started_at);

-- Version 0 holds the original source.
CREATE TABLE versions (
    run_id TEXT NOT NULL REFERENCES runs,
    number INTEGER NOT NULL,
    author TEXT NOT NULL,
    fingerprint TEXT,
    text_digest TEXT NOT NULL REFERENCES texts,
    data TEXT NOT NULL,
    PRIMARY KEY (run_id, number)
);
CREATE INDEX versions_by_fingerprint ON versions (fingerprint);

CREATE TABLE exchanges (
    id INTEGER PRIMARY KEY,
    run_id TEXT NOT NULL REFERENCES runs,
    name TEXT NOT NULL,
    data TEXT NOT NULL,
    UNIQUE (run_id, name)
);

-- What worked and what failed. A later result for the same kernel, device and method replaces the earlier one.
CREATE TABLE lessons (
    lesson_id TEXT PRIMARY KEY,
    kernel_key TEXT NOT NULL,
    words TEXT NOT NULL,
    learned_at TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX lessons_by_kernel ON lessons (kernel_key);
CREATE INDEX lessons_by_time ON lessons (learned_at);
