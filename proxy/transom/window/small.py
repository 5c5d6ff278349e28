"""Which models are small. Four unfamiliar tools derail such a model, so `tools = "auto"` gives it none."""

import re

_FEWEST_PARAMETERS = 14 * 10**9
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
# Such as "8.2B", "8x7B" or Gemma's "e4b". In "30B-A3B" the second figure counts only the active experts.
_SIZE = re.compile(r"(?<![a-z\d.])e?(?:(\d{1,3})x)?(\d{1,4}(?:\.\d{1,3})?)([kmbt])(?![a-z\d])", re.IGNORECASE)
# In a name, "128k" and "1m" are the sizes of windows.
_LEAST_NAMED = 10**8


def parameters_in(text: str) -> int | None:
    """The first size that a model's name or a server's label gives."""
    for experts, figure, unit in _SIZE.findall(text):
        parameters = round(int(experts or 1) * float(figure) * _UNITS[unit.lower()])
        if parameters >= _LEAST_NAMED:
            return parameters
    return None


def small_because(name: str, local_server: str | None, reported: int | None) -> str:
    """It is empty for a model that is not small. `reported` is the number of parameters that the server gives."""
    if reported:
        source, parameters = f"{local_server or 'the upstream'} reports", reported
    elif named := parameters_in(name):
        source, parameters = "its name says", named
    elif local_server:
        return f"{local_server} does not report its size"
    else:
        return ""
    billions = round(parameters / 10**9, 1)
    return f"{source} {billions:g} billion parameters" if parameters < _FEWEST_PARAMETERS else ""
