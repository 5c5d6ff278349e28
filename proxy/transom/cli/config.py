from transom.cli.options import (
    ConfigFile,
    ContextWindow,
    Host,
    Model,
    Port,
    Store,
    Upstream,
    WorkBudget,
    Workers,
    settings_from,
)
from transom.cli.terminal import open_console, plain

_COMMENT_COLUMN = 40


def config(
    model: Model = None,
    upstream: Upstream = None,
    host: Host = None,
    port: Port = None,
    config: ConfigFile = None,
    store: Store = None,
    context_window: ContextWindow = None,
    work_budget: WorkBudget = None,
    workers: Workers = None,
) -> None:
    """Print the settings that are in force, and where each came from.

    The output is itself a config file. Use it to keep the same settings even if a later release changes its defaults.
    With `--model`, it has only the settings for that model. Passwords and keys are left out, and no upstream is called.
    """
    from rich.text import Text

    from transom.config.export import export

    flags = {"upstream": upstream, "host": host, "port": port, "store": store, "workers": workers}
    settings = settings_from(config, context_window=context_window, work_budget=work_budget, **flags)
    console = open_console()
    for code, comment in export(settings, model):
        line = Text(plain(code), "bold" if code.startswith("[") else "dim" if code.startswith("#") else "")
        if comment:
            line.append(f"{' ' * max(2, _COMMENT_COLUMN - len(line))}# {plain(comment)}", "dim")
        console.print(line, soft_wrap=True)
