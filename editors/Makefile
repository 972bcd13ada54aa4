# The project's .venv must exist: the wheel is built with it, and the tests use its server.
ROOT := $(abspath ..)
MODULES := vscode/node_modules/.package-lock.json

.PHONY: package lint test test-neovim test-vscode tools modules

package: $(MODULES)
	cd vscode && npm run package

lint: $(MODULES)
	cd vscode && npm run lint

test: test-neovim test-vscode

test-neovim: tools
	PATH="$(ROOT)/.venv/bin:$$PATH" XDG_STATE_HOME="$(ROOT)/.tools/state" \
		"$(ROOT)/.tools/editors/bin/nvim" --clean -n --headless -l neovim/test.lua

test-vscode: tools package
	cd vscode && npm test

tools:
	./install-test-tools.sh

modules: $(MODULES)

$(MODULES): vscode/package-lock.json
	cd vscode && npm ci --no-audit --no-fund
