def render(x):
    return ""
