-- kopt in Neovim 0.12 or later: copy this into init.lua, or into a file under plugin/.
vim.lsp.config("kopt", {
  cmd = { "kopt-lsp" },
  filetypes = { "cuda", "python" },
  root_dir = function(buffer, attach)
    local text = table.concat(vim.api.nvim_buf_get_lines(buffer, 0, -1, true))
    if vim.bo[buffer].filetype == "cuda" or (text:find("load_inline") and text:find("__global__")) then
      attach(vim.fs.root(buffer, { "compile_commands.json", ".git" }))
    end
  end,
  init_options = { measure = "profile" },
  on_attach = function(_, buffer)
    vim.lsp.codelens.enable(true, { bufnr = buffer })
    vim.lsp.inlay_hint.enable(true, { bufnr = buffer })
  end,
})
vim.lsp.enable("kopt")
-- A Python file that has just gained its first kernel.
vim.api.nvim_create_autocmd("BufWritePost", { pattern = "*.py", command = "lua vim.lsp.enable('kopt')" })
