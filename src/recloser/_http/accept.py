"""Which of the formats that Recloser can answer in a client wants."""

OPENMETRICS = "application/openmetrics-text"


def preferred_format(accept: str) -> str:
    """The format that an Accept header ranks highest; of equals, the first that it names."""
    best, form = (0.0, True), "json"
    for offer in accept.lower().replace(" ", "").split(","):
        media, *parameters = offer.split(";")
        options = dict(parameter.partition("=")[::2] for parameter in parameters)
        weight = options.get("q", "1")
        quality = float(weight) if weight.replace(".", "", 1).isdecimal() else 0.0
        offered = {
            "application/json": "json",
            "application/*": "json",
            "*/*": "json",
            "text/html": "html",
            OPENMETRICS: "prometheus",
            "text/plain": "prometheus" if "version" in options else None,
        }.get(media)
        if offered and (rank := (quality, "*" not in media)) > best:
            best, form = rank, offered
    return form
