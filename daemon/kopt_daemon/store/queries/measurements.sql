-- name: find_kernel
SELECT id FROM kernels WHERE file = :file AND name = :name;

-- name: add_kernel
INSERT INTO kernels (file, name) VALUES (:file, :name);

-- name: add_own_ancestry
INSERT INTO ancestry (kernel_id, ancestor_id, until_id)
SELECT id, id, 9223372036854775807 FROM kernels WHERE file = :file AND name = :name;

-- name: find_twin
-- Where this very version was measured last.
SELECT id, file FROM kernels
WHERE name = :name AND id = (
    SELECT kernel_id FROM measurements WHERE id = (SELECT max(id) FROM measurements WHERE fingerprint = :fingerprint)
);

-- name: inherit
INSERT INTO ancestry (kernel_id, ancestor_id, until_id)
SELECT :kernel_id, ancestor_id, min(until_id, (SELECT max(id) FROM measurements))
FROM ancestry WHERE kernel_id = :twin_id
ON CONFLICT (kernel_id, ancestor_id) DO UPDATE SET until_id = max(until_id, excluded.until_id);

-- name: find_author
-- A run's version 0 is whatever the user had, so it proves nothing about who wrote it.
SELECT author FROM versions WHERE fingerprint = :fingerprint AND number > 0 AND NOT EXISTS (
    SELECT 1 FROM versions AS original
    WHERE original.run_id = versions.run_id AND original.number = 0 AND original.fingerprint = :fingerprint
) AND NOT EXISTS (
    SELECT 1 FROM measurements WHERE id = (SELECT min(id) FROM measurements WHERE fingerprint = :fingerprint)
    AND json_extract(data, '$.author') = 'user'
)
ORDER BY rowid LIMIT 1;

-- name: find_operator
SELECT json_extract(data, '$.outcome') FROM versions
WHERE fingerprint = :fingerprint AND json_array_length(data, '$.outcome.steps') > 0 ORDER BY rowid DESC LIMIT 1

-- name: add_measurement
INSERT OR IGNORE INTO measurements (kernel_id, fingerprint, device, shape, shape_basis, measured_at, text_digest, data)
VALUES (:kernel_id, :fingerprint, :device, :shape, :shape_basis, :measured_at, :text_digest, :data);

-- name: kernel_names
SELECT name FROM kernels WHERE file = :file ORDER BY id;

-- name: files
SELECT DISTINCT file FROM kernels ORDER BY file;

-- name: history
-- Newest first. The inner limit keeps the cost independent of how long a history is.
SELECT m.data, m.shape_basis, m.text_digest
FROM kernels AS k
JOIN ancestry AS a ON a.kernel_id = k.id
JOIN measurements AS m ON m.id IN (
    SELECT id FROM measurements WHERE kernel_id = a.ancestor_id AND id <= a.until_id ORDER BY id DESC LIMIT :limit
)
WHERE k.file = :file AND k.name = :name
ORDER BY m.id DESC LIMIT :limit;

-- name: history_on_device
SELECT m.data, m.shape_basis, m.text_digest
FROM kernels AS k
JOIN ancestry AS a ON a.kernel_id = k.id
JOIN measurements AS m ON m.id IN (
    SELECT id FROM measurements WHERE kernel_id = a.ancestor_id AND device = :device AND id <= a.until_id
    ORDER BY id DESC LIMIT :limit
)
WHERE k.file = :file AND k.name = :name
ORDER BY m.id DESC LIMIT :limit;

-- name: find_text
SELECT text FROM texts WHERE digest = coalesce(
    (
        SELECT text_digest FROM measurements JOIN kernels ON kernels.id = kernel_id
        WHERE fingerprint = :fingerprint ORDER BY file = :file DESC, measurements.id DESC LIMIT 1
    ),
    (SELECT text_digest FROM versions WHERE fingerprint = :fingerprint ORDER BY rowid DESC LIMIT 1)
);

-- name: save_diagnosis
INSERT OR REPLACE INTO diagnoses (fingerprint, device, shape, text_digest, data)
VALUES (:fingerprint, :device, :shape, :text_digest, :data);

-- name: find_diagnosis
SELECT data, text FROM diagnoses JOIN texts ON digest = text_digest
WHERE fingerprint = :fingerprint AND device = :device AND shape = :shape;

-- name: find_stalls
SELECT fingerprint, device, data FROM diagnoses
WHERE fingerprint IN (SELECT fingerprint FROM measurements WHERE kernel_id IN (SELECT id FROM kernels WHERE name = :name))
AND instr(data, :code)
ORDER BY rowid DESC;
