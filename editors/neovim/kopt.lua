-- kopt in Neovim 0.12 or later: copy this into init.lua, or into a file under plugin/.
vim.lsp.config("kopt", {
  cmd = { "kopt-lsp" },
  filetypes = { "cuda" },
  root_markers = { "compile_commands.json", ".git" },
  init_options = { measure = "profile" },
  on_attach = function(_, buffer)
    vim.lsp.codelens.enable(true, { bufnr = buffer })
    vim.lsp.inlay_hint.enable(true, { bufnr = buffer })
  end,
})
vim.lsp.enable("kopt")
