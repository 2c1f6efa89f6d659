class Launcher:
    result = None
    def __init__(self, s): pass
