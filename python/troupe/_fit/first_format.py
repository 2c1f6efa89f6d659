class FirstFormat:
    pass
def find_first_format(path):
    return None
