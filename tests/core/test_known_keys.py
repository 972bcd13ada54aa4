"""Which values of the environment count as keys. All of these are made up."""

import pytest

from kopt_daemon.core.known_keys import keys_among

MADE_UP = "x7Qm2Lr9Vt4Kp8Zw"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("AWS_SECRET_ACCESS_KEY", f"/{MADE_UP}/a+b", None),
        ("DB_PASSWORD", f"$2b$12${MADE_UP}", None),
        ("DB_PASSWORD", "$uperS3cret", None),
        ("API_TOKEN", f".{MADE_UP}", None),
        ("API_TOKEN", f"~{MADE_UP}", None),
        *((name, MADE_UP, None) for name in ("GH_PAT", "MYSQL_PWD", "DB_PASS", "API_KEY_PROD", "GPG_PASSPHRASE")),
        ("DATABASE_URL", f"postgres://app:{MADE_UP}@localhost:5432/app", MADE_UP),
        ("DATABASE_URL", f"redis://:{MADE_UP}%40@localhost", f"{MADE_UP}@"),
        ("DATABASE_URL", "postgres://app:float@localhost/app", "postgres://app:float"),
        ("REMOTE", f"https://{MADE_UP}@localhost/repo.git", MADE_UP),
        ("WEBHOOK", f"https://localhost/hook?id=3&token={MADE_UP}", MADE_UP),
        ("CONNECTION", f"Server=localhost;Password={MADE_UP};Pooling=true", MADE_UP),
    ],
)
def test_secrets_are_found(name, value, secret):
    keys = keys_among({name: value})
    assert (secret or value) in keys and "float" not in keys


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("SSH_KEY", path) for path in ("~/.ssh/id_ed25519", "./k3y5.pem", "/absent/server.pem", f"/usr/{MADE_UP}")),
        *(("API_KEY", value) for value in ("$OTHER_KEY", "${OTHER_KEY}", "$HOME/key", "ollama", "123456789")),
        ("KEY_TYPE", "uint32_t"),
        ("LLVM_PASS", "loop-unroll"),
        ("MAX_TOKENS_FIELD", "maxOutputTokens"),
        ("TOKEN_URL", "https://localhost:8080/oauth2/token"),
        ("TOKENIZER", MADE_UP),
        ("CUDA_COMPAT", MADE_UP),
        ("CPATH", "include/cuda12"),
        ("REMOTE", "ssh://git@localhost:2222/repo.git"),
        ("CUDAFLAGS", "-DSORT_KEY=uint64_t -O3"),
    ],
)
def test_paths_and_code_are_left_alone(name, value):
    assert keys_among({name: value}) == []
