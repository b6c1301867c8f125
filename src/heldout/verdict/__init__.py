"""The code that decides. It takes bytes and a trust file: no disk, network or clock."""
