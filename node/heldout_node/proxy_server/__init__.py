"""The process behind `heldout_node.proxy`, which reads what a harness or a set-up script sends.

It reports to its owner in lines of JSON, each before the step that it describes:

    ["ready"] or ["cannot-start", CAUSE]
    ["request", NUMBER, ENTRY]      what the record should say if nothing more is heard of it
    ["connected", DESTINATION]      no byte has gone there yet
    ["finished", NUMBER]
    ["end"]                         the owner asked for it, and nothing more will pass
"""
